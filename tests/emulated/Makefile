# Builds $(BUILD)/$(KIND)/runner, for KIND = neon, sanitized, or simde-VARIANT. runners.py passes the variables.
CSRC := ../../csrc
OUT := $(BUILD)/$(KIND)
FLAGS := $(PRODUCT_FLAGS) -Wno-psabi -I$(CSRC) -MMD -MP
SOURCES := runner.cpp $(wildcard $(CSRC)/ops/*.cpp $(CSRC)/cpu/*.cpp)
VARIANTS := $(wildcard $(CSRC)/cpu/variants/*.cpp)

ifeq ($(KIND),neon)
CXX := aarch64-linux-gnu-g++
LINK := -static
else ifeq ($(KIND),sanitized)
FLAGS += -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
else
VARIANT := $(KIND:simde-%=%)
SOURCES += simde_variants.cpp
VARIANTS := $(CSRC)/cpu/variants/$(VARIANT).cpp
$(OUT)/$(VARIANT).o: FLAGS += -O1 -DKVSTORE_EMULATED -D$(VARIANT)_kernels=emulated_kernels -include simde_gaps.h
endif

OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(notdir $(VARIANTS) $(SOURCES)))
vpath %.cpp $(CSRC)/ops $(CSRC)/cpu $(CSRC)/cpu/variants

$(OUT)/runner: $(OBJECTS)
	$(CXX) $(FLAGS) $(LINK) $^ -o $@

$(OUT)/%.o: %.cpp Makefile ../../setup.py
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(OBJECTS:.o=.d)
