# Wraps the text of INPUT in a raw string literal, for generated kernels to start with.
file(READ "${INPUT}" content)
file(WRITE "${OUTPUT}" "R\"kiln(${content})kiln\"\n")
