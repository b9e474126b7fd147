# treadle._cuda. The runtime is linked in, and it looks for the driver only when called.
find_package(CUDAToolkit REQUIRED)
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
pybind11_add_module(_cuda NO_EXTRAS module.cpp batch.cpp runner.cpp ${kernels})
set_target_properties(_cuda PROPERTIES CXX_STANDARD 20 CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
target_compile_definitions(_cuda PRIVATE TREADLE_PTX_HEADER="../ptx.h")
# Exact replay needs every tile shape to round alike, so the compiler may not fuse multiplies and adds.
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false> $<$<COMPILE_LANGUAGE:CXX>:-Wall>)
target_link_libraries(_cuda PRIVATE CUDA::cudart_static)
# PyTorch has a runtime of its own, and the two must not take each other's symbols.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda DESTINATION treadle)
