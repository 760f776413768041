# Builds $(OUT)/runner: the CUDA kernels' own source on the simulated GPU. With SANITIZE=1, under ASan and UBSan.
CSRC := ../../../csrc
FLAGS := -std=c++20 -ffp-contract=off -fno-strict-aliasing -fno-math-errno -Wall -Wno-unknown-pragmas -Wno-psabi
FLAGS += -I. -I$(CSRC) -MMD -MP $(if $(shell grep -sw -m1 avx2 /proc/cpuinfo),-mavx2 -mfma -mf16c -mpopcnt)
KERNELS := $(notdir $(wildcard $(CSRC)/cuda/*/*.cu $(CSRC)/cuda/*.cu))
MACHINE := machine.cpp instructions.cpp
HOST := gpu.cpp runner.cpp backend.cpp $(notdir $(wildcard $(CSRC)/ops/*.cpp))
objects = $(addprefix $(OUT)/,$(addsuffix .o,$(basename $(1))))
OBJECTS := $(call objects,$(KERNELS) $(MACHINE) $(HOST))
vpath %.cu $(CSRC)/cuda $(CSRC)/cuda/kernels $(CSRC)/cuda/lean $(CSRC)/cuda/select
vpath %.cpp $(CSRC)/cuda $(CSRC)/ops ../emulated

SANITIZERS := $(if $(SANITIZE),-g1 -fsanitize=address -fsanitize=alignment -fsanitize=shift -fno-sanitize-recover=all)
$(call objects,$(KERNELS)): FLAGS += -O1 $(SANITIZERS)
$(call objects,$(MACHINE)): FLAGS += -O2 -fno-ipa-ra -fno-ipa-icf $(SANITIZERS)

$(OUT)/runner: $(OBJECTS)
	$(CXX) $(SANITIZERS) $^ -o $@

$(OUT)/%.o: %.cu Makefile | $(OUT)
	$(CXX) $(FLAGS) -x c++ -c $< -o $@

$(OUT)/%.o: %.cpp Makefile | $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

# The runner with one file of kernels compiled against the changed sources in $(MUTANT).
$(MUTANT)/runner: $(OUT)/runner
	$(CXX) -I$(MUTANT) $(FLAGS) -O0 $(SANITIZERS) -x c++ -c $(MUTANT)/cuda/$(UNIT) -o $(MUTANT)/unit.o
	$(CXX) $(SANITIZERS) $(MUTANT)/unit.o $(filter-out $(call objects,$(notdir $(UNIT))),$(OBJECTS)) -o $@

$(OUT):
	mkdir -p $@

-include $(OBJECTS:.o=.d)
