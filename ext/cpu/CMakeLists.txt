# The kernels and the runner, with no Python in them, so that emulators and sanitizers can run them alone.
find_package(Threads REQUIRED)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(treadle_flags INTERFACE)
target_compile_features(treadle_flags INTERFACE cxx_std_20)
# Exact replay needs every tile shape to round alike, so the compiler may not fuse multiplies and adds.
target_compile_options(treadle_flags INTERFACE -ffp-contract=off -fno-math-errno -Wall)

set(sampling adjustments.cpp chain.cpp cuts.cpp history.cpp scores.cpp step.cpp trace.cpp)
list(TRANSFORM sampling PREPEND sampling/)
set(runner runner.cpp runner_adapters.cpp runner_experts.cpp runner_remainders.cpp runner_setup.cpp)
add_library(treadle_cpu STATIC adapter.cpp batch.cpp dispatch.cpp pool.cpp ${runner} ${sampling})
# These small files are compiled as one, since most of their time goes on the same headers.
set_target_properties(treadle_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sampling} PROPERTIES UNITY_GROUP sampling)
set_source_files_properties(${runner} PROPERTIES UNITY_GROUP runner)
target_link_libraries(treadle_cpu PUBLIC treadle_flags Threads::Threads)

function(add_instruction_set name)
    add_library(kernels_${name} OBJECT kernels/table.cpp)
    target_link_libraries(kernels_${name} PRIVATE treadle_flags)
    target_compile_options(kernels_${name} PRIVATE ${ARGN})
    target_compile_definitions(kernels_${name} PRIVATE TREADLE_ISA=${name} TREADLE_ISA_HEADER="../isa/${name}.h")
    target_sources(treadle_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_instruction_set(avx2 -march=haswell)
    add_instruction_set(avx512 -march=cascadelake -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
