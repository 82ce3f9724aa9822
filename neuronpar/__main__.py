from neuronpar.cli import program

program()
