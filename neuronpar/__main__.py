import sys

from neuronpar.cli import main

sys.exit(main())
