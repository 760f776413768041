# Builds $(BUILD)/$(KIND)/runner, for KIND = qemu-neon, simde-VARIANT or sanitized-VARIANT.
CSRC := ../../../csrc
OUT := $(BUILD)/$(KIND)
VARIANT := $(lastword $(subst -, ,$(KIND)))
FLAGS := $(PRODUCT_FLAGS) -fopenmp -Wno-psabi -I$(CSRC) -MMD -MP
SHARED := $(CSRC)/ops $(CSRC)/cpu $(CSRC)/cpu/attend $(CSRC)/cpu/select
SOURCES := $(VARIANT).cpp runner.cpp one_variant.cpp $(notdir $(wildcard $(SHARED:=/*.cpp)))
OBJECTS := $(SOURCES:%.cpp=$(OUT)/%.o)
vpath %.cpp $(SHARED) $(CSRC)/cpu/variants

KERNEL_FLAGS := -D$(VARIANT)_kernels=only_kernels
ifeq ($(KIND),qemu-neon)
CXX := aarch64-linux-gnu-g++
LINK := -static
else ifeq ($(KIND),sanitized-$(VARIANT))
FLAGS += -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
else
KERNEL_FLAGS += -O1 -DKVSTORE_EMULATED -include simde_gaps.h
endif

$(OUT)/runner: $(OBJECTS)
	$(CXX) $(FLAGS) $(LINK) $^ -o $@

$(OUT)/$(VARIANT).o: FLAGS += $(KERNEL_FLAGS)
$(OUT)/%.o: %.cpp Makefile ../../../setup.py
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(OBJECTS:.o=.d)
