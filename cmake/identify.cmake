# Writes to OUTPUT the VERSION, and a digest of the sources under ROOT.
file(GLOB_RECURSE files "${ROOT}/src/*" "${ROOT}/include/*")
foreach(file IN LISTS files)
  file(SHA256 "${file}" digest)
  string(SHA256 identity "${identity}${digest}")
endforeach()
string(SUBSTRING "${identity}" 0 16 identity)
file(WRITE "${OUTPUT}" "#define KILN_VERSION \"${VERSION}\"\n#define KILN_BUILD_IDENTITY \"${identity}\"\n")
