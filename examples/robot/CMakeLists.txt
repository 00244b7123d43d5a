cmake_minimum_required(VERSION 3.18)
project(keras_notes LANGUAGES CXX)

set(ONNXRUNTIME_ROOT "" CACHE PATH "The directory that holds ONNX Runtime's include/ and lib/")
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h
          HINTS "${ONNXRUNTIME_ROOT}/include" PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime HINTS "${ONNXRUNTIME_ROOT}/lib")
if(NOT ONNXRUNTIME_INCLUDE OR NOT ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "ONNX Runtime was not found. Name its directory with -DONNXRUNTIME_ROOT=...")
endif()

add_library(keras_notes INTERFACE)
add_library(keras_notes::keras_notes ALIAS keras_notes)
target_compile_features(keras_notes INTERFACE cxx_std_17)
target_include_directories(keras_notes INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(keras_notes SYSTEM INTERFACE "${ONNXRUNTIME_INCLUDE}")
target_link_libraries(keras_notes INTERFACE "${ONNXRUNTIME_LIBRARY}")

# conda-forge's ONNX Runtime needs the newer libstdc++ in the same directory.
get_filename_component(onnxruntime_directory "${ONNXRUNTIME_LIBRARY}" DIRECTORY)
target_link_directories(keras_notes INTERFACE "${onnxruntime_directory}")

# The example is not built when another project calls add_subdirectory.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  add_executable(listen listen.cpp)
  target_compile_options(listen PRIVATE -Wall -Wextra)
  target_link_libraries(listen PRIVATE keras_notes::keras_notes)
endif()
