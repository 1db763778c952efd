// A network as JSON, which every later Kiln has to read. docs/files.md describes it.
#pragma once

#include <span>

#include "network/network.h"

namespace kiln::format {

std::string write_network(const Network& network);

// Builds the network anew, node by node, so that whatever the text holds no access leaves its tensor. The text names
// its custom kernels, and `kernel_sources` must hold the source of each.
Network read_network(std::string_view source, std::span<const std::string> kernel_sources);

// Those of the network and of its inner networks.
std::vector<std::string> custom_kernel_sources(const Network& network);

}  // namespace kiln::format
