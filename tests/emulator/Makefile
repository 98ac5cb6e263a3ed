# Compiles the kernels and their Cython wrapper for the CPU. build() in toolchain.py runs this from
# the repository's root, and sets OUT, PYTHON, PYTHON_INCLUDE and SANITIZE.

HERE := tests/emulator
FLAGS := -std=c++17 -g1 -fPIC -march=native -fno-plt -fno-math-errno -ffp-contract=off \
	-fno-strict-aliasing -fcf-protection=none -MMD -MP -DGPUKNN_EMULATOR -I$(HERE)/include -Icuda
# `bounds` covers the arrays that `address` puts no guard after: members of a struct, `__shared__`
# arrays that belong to an inline function or are aligned to more than 64 bytes, and a thread's own.
CHECKS := -fsanitize=address,alignment,bounds -fno-sanitize-recover=all \
	--param=asan-stack=0 -fno-sanitize-address-use-after-scope
KERNEL_FLAGS := -O1 -fvisibility=hidden $(if $(SANITIZE),$(CHECKS))

ENGINE := $(OUT)/scheduler.o $(OUT)/tensor_core.o
KERNELS := $(patsubst %,$(OUT)/%.o,$(filter-out cuda/core/device.cu,$(wildcard cuda/*/*.cu)))

# The rename keeps a half-written file from a process that is loading it.
LINK = g++ $(KERNEL_FLAGS) -pthread $(filter %.o,$^) -o $@.tmp $(1) && mv $@.tmp $@

$(OUT)/_native.so: $(OUT)/_native.o $(KERNELS) $(ENGINE) $(OUT)/device.o $(wildcard cuda/*/)
	$(call LINK,-shared -Xlinker -Bsymbolic)

$(OUT)/selftest: $(OUT)/$(HERE)/selftest.cu.o $(ENGINE)
	$(call LINK)

$(OUT)/precompiled.h.gch: $(HERE)/precompiled.h $(HERE)/Makefile
	g++ $(FLAGS) $(KERNEL_FLAGS) -x c++-header -c $< -o $@

$(OUT)/%.cu.o: %.cu $(OUT)/precompiled.h.gch
	mkdir -p $(@D)
	g++ $(FLAGS) $(KERNEL_FLAGS) -I$(OUT) -I$(HERE) -include precompiled.h -x c++ -c $< -o $@

$(OUT)/%.o: $(HERE)/%.cpp $(HERE)/Makefile
	g++ $(FLAGS) -O3 -fvisibility=hidden -Wall -c $< -o $@

$(OUT)/_native.o: $(OUT)/_native.cpp $(HERE)/Makefile
	g++ $(FLAGS) -I"$(PYTHON_INCLUDE)" -c $< -o $@

$(OUT)/_native.cpp: gpuknn/_core/device/gpu/_native.pyx $(OUT)/api.pxi
	"$(PYTHON)" -m cython --module-name emulator._native -I $(OUT) --cplus $< -o $@

# It is rewritten only if it changes.
$(OUT)/api.pxi: build_wrapper.py $(wildcard cuda/*/api.h) gpuknn/_core/base/elements.h
	"$(PYTHON)" $< $@

.DELETE_ON_ERROR:
-include $(wildcard $(OUT)/*.d $(KERNELS:.o=.d) $(OUT)/$(HERE)/*.d)
