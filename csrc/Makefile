# Builds and runs every tests/test_*.c against the core, with no Python. From the repository's root:
#
#   make -C csrc test       as the extension is compiled
#   make -C csrc asan       under AddressSanitizer and UndefinedBehaviorSanitizer
#   make -C csrc tsan       under ThreadSanitizer
#   make -C csrc arm        cross-compiled for aarch64 and run under qemu
#   make -C csrc warnings   gcc and clang with warnings as errors, the binding included
#   make -C csrc tidy       clang-tidy, a file at a time; tidy-core/walk.c checks one
#   make -C csrc fuzz       the planner under libFuzzer, for SECONDS; FUZZ=pickle or FUZZ=containers for readers
#
# ONLY=matrix runs tests/test_matrix.c alone. A test that needs link flags sets LINK_test_<name> below.

PYTHON ?= python3
MODE ?= test
ONLY ?= *
SECONDS ?= 180
FUZZ ?= plan
OUT := ../build/c/$(MODE)

BASE := -std=c11 -I. -pthread -ffp-contract=off -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -Wall -Wextra
BINDING = -DPy_LIMITED_API=0x030A0000 $(shell $(PYTHON) -c \
	'import numpy, sysconfig; print("-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include())')

FLAGS_test := -O3
FLAGS_asan := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS_tsan := -O1 -g1 -fsanitize=thread
FLAGS_arm := -O3 -static -Werror
FLAGS_fuzz := $(FLAGS_asan) -fsanitize=fuzzer-no-link
COMPILER_fuzz := clang
COMPILER_arm := aarch64-linux-gnu-gcc
RUN_arm := qemu-aarch64
# ThreadSanitizer cannot map its shadow memory under the wide address randomization of recent kernels.
RUN_tsan := setarch -R

COMPILE := $(or $(COMPILER_$(MODE)),$(CC)) $(BASE) $(FLAGS_$(MODE)) $(CFLAGS)
CORE := $(patsubst %.c,$(OUT)/%.o,$(wildcard core/*.c))
TESTS := $(patsubst tests/%.c,%,$(wildcard tests/test_$(ONLY).c))
SOURCES := $(wildcard core/*.c python/*.c tests/*.c fuzz/*.c)
TIDY := $(addprefix tidy-,$(wildcard core/*.c python/*.c))

.PHONY: test asan tsan arm run warnings tidy $(TIDY) fuzz clean
.SECONDARY:

test asan tsan arm:
	@$(MAKE) --no-print-directory MODE=$@ run

run: $(TESTS:%=run-%)

run-%: $(OUT)/%
	$(RUN_$(MODE)) $<

$(OUT)/test_%: $(OUT)/tests/test_%.o $(CORE)
	@$(COMPILE) $^ $(LINK_test_$*) -lm -o $@

$(OUT)/%.o: %.c Makefile
	@mkdir -p $(@D)
	@$(COMPILE) -MMD -MP -c $< -o $@

FUZZING_plan := -max_len=400 -len_control=0
FUZZING_pickle = -max_len=16384 -seed_inputs=$(shell find ../tests/reference -name .metadata -size -32 | paste -sd,)
FUZZING_containers = -max_len=16384 -seed_inputs=$(shell \
	for kind in pt safetensors; do find ../tests/reference -name "*.$$kind" -size -32 | head -20; done | paste -sd,)

fuzz:
	@$(MAKE) --no-print-directory MODE=fuzz ../build/c/fuzz/$(FUZZ)
	../build/c/fuzz/$(FUZZ) -max_total_time=$(SECONDS) $(FUZZING_$(FUZZ)) -timeout=10 -artifact_prefix=../build/c/fuzz/

$(OUT)/$(FUZZ): $(OUT)/fuzz/$(FUZZ).o $(CORE)
	@$(COMPILE) -fsanitize=fuzzer $^ -lm -o $@

warnings:
	gcc $(BASE) $(BINDING) -Werror -fsyntax-only $(SOURCES)
	clang $(BASE) $(BINDING) -Werror -fsyntax-only $(SOURCES)

tidy: $(TIDY)

# At its default of 225,000 states per function, the analyzer takes twice as long.
$(TIDY): tidy-%:
	clang-tidy --quiet $* -- $(BASE) $(if $(filter python/%,$*),$(BINDING)) -fno-caret-diagnostics \
		-Xclang -analyzer-config -Xclang max-nodes=100000

clean:
	rm -rf ../build/c

-include $(wildcard $(OUT)/*/*.d)
