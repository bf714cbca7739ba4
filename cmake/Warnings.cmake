option(RLGUARD_WERROR "Treat compiler warnings as errors" OFF)

# Designated initialisers leave fields at their defaults on purpose.
function(rlguard_warn target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${RLGUARD_WERROR}>>:-Werror>")
endfunction()
