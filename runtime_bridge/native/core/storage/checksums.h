// The checksum at the end of a .pte or a .ptd. compile_specs/checksums.py writes it.
#pragma once

#include <filesystem>
#include <string>

namespace pomona {

// Fails if the file is damaged, with a message that starts with `subject`. Call it before ExecuTorch parses the file.
// It skips the weights that a backend checks as it reads them. A file that was written without a checksum passes.
void verify_checksum(const std::filesystem::path& path, const std::string& subject);

}  // namespace pomona
