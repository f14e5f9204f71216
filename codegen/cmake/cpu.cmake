# Adds the generated kc_units and the hand-written kc_shared to kc_target.
find_package(Threads REQUIRED)
target_sources(${kc_target} PRIVATE ${kc_units} ${kc_shared})
target_link_libraries(${kc_target} INTERFACE Threads::Threads)
