#include "format/streams.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <memory>

#include "runtime/files.h"
#include "support/error.h"

namespace kiln::format {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded, std::string_view action, const std::string& path) {
  if (!succeeded) fail(Fault::File, "cannot {} {}: {}", action, path, std::generic_category().message(errno));
}

}  // namespace

Source open_file(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check(descriptor >= 0, "open", path);
  const std::shared_ptr<const int> file(new int(descriptor), [](const int* owned) {
    close(*owned);
    delete owned;
  });
  struct stat status{};
  check(fstat(descriptor, &status) == 0, "open", path);
  if (!S_ISREG(status.st_mode)) fail(Fault::File, "cannot open {}: it is not a regular file", path);
  // It is read, since a mapping would end the process if someone shortened the file.
  return {path, status.st_size, [file, path](int64_t offset, std::span<char> into) {
            while (!into.empty()) {
              const ssize_t count = TEMP_FAILURE_RETRY(pread(*file, into.data(), into.size(), offset));
              check(count >= 0, "read", path);
              if (count == 0) fail(Fault::File, "{} was truncated while it was being read", path);
              into = into.subspan(count);
              offset += count;
            }
          }};
}

Source open_bytes(std::string_view bytes) {
  return {"the file", std::ssize(bytes),
          [bytes](int64_t offset, std::span<char> into) { bytes.copy(into.data(), into.size(), offset); }};
}

void write_atomically(const std::string& path, const std::function<void(const Sink&)>& write) {
  try {
    // A link stays a link.
    const fs::path target = weakly_canonical(fs::absolute(path));
    const fs::file_status old = status(target);
    if (exists(old) && !is_regular_file(old)) fail(Fault::File, "cannot write {}: it is not a regular file", path);
    check(access(target.parent_path().c_str(), W_OK) == 0, "write", path);

    const TemporaryFolder aside(target.parent_path());
    const fs::path draft = aside.path() / target.filename();
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(draft.c_str(), "wbe"), std::fclose);
    check(file != nullptr, "write", path);
    write([&](std::string_view bytes) {
      check(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file.get()) == 1, "write", path);
    });
    check(std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0, "write", path);
    if (exists(old)) permissions(draft, old.permissions());
    fs::rename(draft, target);
  } catch (const fs::filesystem_error& error) {
    fail(Fault::File, "cannot write {}: {}", path, error.code().message());
  }
}

}  // namespace kiln::format
