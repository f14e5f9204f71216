# Installs what `add` compiles with. An editable install uses the sources where they lie.
function(_kernelcut_install_kit name destination generated source_dir)
  set(target ${name}_kernels)
  string(TOUPPER "${name}_ADDS_KERNELS" macro)
  set_property(SOURCE ${generated_tables} APPEND PROPERTY COMPILE_DEFINITIONS ${macro})
  install(FILES "${generated}/${name}_kit.json" DESTINATION "${destination}")

  # CMake writes the file once for each language, with all that the project gives the target later.
  set(definitions "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
  file(GENERATE OUTPUT "${generated}/flags/$<CONFIG>/${name}_flags_$<COMPILE_LANGUAGE>.txt" CONTENT
"-std=c++$<TARGET_PROPERTY:${target},CXX_STANDARD>
$<$<NOT:$<CONFIG:Debug,>>:-DNDEBUG>
$<$<BOOL:${definitions}>:-D$<JOIN:${definitions},\n-D>>
$<JOIN:$<TARGET_PROPERTY:${target},COMPILE_OPTIONS>,\n>
" TARGET ${target})
  install(DIRECTORY "${generated}/flags/$<CONFIG>/" DESTINATION "${destination}")

  if(SKBUILD_STATE STREQUAL "editable")
    return()
  endif()
  cmake_path(GET source_dir FILENAME place)
  set(count 0)
  foreach(folder IN ITEMS "${source_dir}" ${ARGN})
    file(REAL_PATH "${folder}" folder)
    cmake_path(IS_PREFIX folder "${CMAKE_BINARY_DIR}" NORMALIZE holds_build)
    if(holds_build)
      message(FATAL_ERROR "${folder} cannot be installed, as it holds the build folder.")
    endif()
    install(DIRECTORY "${folder}/" DESTINATION "${destination}/${place}")
    math(EXPR count "${count} + 1")
    set(place "${name}_headers/${count}")
  endforeach()
endfunction()
