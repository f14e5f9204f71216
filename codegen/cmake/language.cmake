# For a backend with no script of its own: CMake compiles its sources in its language.
set_source_files_properties(${kc_units} ${kc_shared} PROPERTIES LANGUAGE ${kc_language})
set_property(SOURCE ${kc_units} ${kc_shared} APPEND PROPERTY COMPILE_OPTIONS
             ${generated_${kc_backend}_flags})
target_sources(${kc_target} PRIVATE ${kc_units} ${kc_shared})
