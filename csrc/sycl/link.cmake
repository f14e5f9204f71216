# Links the SYCL objects into a library beside the extension, which is loaded when a SYCL kernel is
# first needed. So a runtime that is missing, or that clashes with torch's, stops no other backend.
set(kc_launchers ${generated_sycl_launchers})
list(TRANSFORM kc_launchers REPLACE ".+" "KC_LAUNCHER(\\0)\n")
list(JOIN kc_launchers "" kc_launchers)
set(kc_listed "${CMAKE_CURRENT_BINARY_DIR}/${kc_folder}")
file(CONFIGURE OUTPUT "${kc_listed}/sycl_launchers.inc" CONTENT "${kc_launchers}")

add_library(kernelcut_sycl SHARED "${kc_SOURCE_DIR}/binding/sycl/exports.cpp")
kernelcut_use_settings(kernelcut_sycl kernelcut)
target_include_directories(kernelcut_sycl PRIVATE "${kc_listed}"
                           "$<TARGET_PROPERTY:${kc_target},INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(kernelcut_sycl PRIVATE ${kc_objects} "${kc_libsycl}")
add_dependencies(kernelcut_sycl ${kc_target}_sycl)
set_target_properties(kernelcut_sycl PROPERTIES INSTALL_RPATH "${kc_rpath}")
install(TARGETS kernelcut_sycl LIBRARY DESTINATION kernelcut)

set(kc_forwarders "${kc_SOURCE_DIR}/binding/sycl/forwarders.cpp")
target_sources(${kc_target} PRIVATE "${kc_forwarders}")
set_source_files_properties("${kc_forwarders}" PROPERTIES
  INCLUDE_DIRECTORIES "${kc_listed};${kc_generated}"
  COMPILE_DEFINITIONS KC_SYCL_LIBRARY="libkernelcut_sycl.so")
