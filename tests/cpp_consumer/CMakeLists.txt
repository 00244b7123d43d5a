# A robot's own project, as examples/robot/README.md describes it.
cmake_minimum_required(VERSION 3.18)
project(robot LANGUAGES CXX)

add_subdirectory(../../examples/robot keras_notes)
# A second translation unit with the header, which would fail to link if a definition were not inline.
file(WRITE "${CMAKE_BINARY_DIR}/other.cpp" "#include <keras_notes.hpp>\n")
add_executable(robot robot.cpp "${CMAKE_BINARY_DIR}/other.cpp")
target_link_libraries(robot PRIVATE keras_notes::keras_notes)
