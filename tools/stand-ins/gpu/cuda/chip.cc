// Reads cubins.

#include "../core/image.h"

namespace stand_in {

unsigned architecture() {
  static const char* other = getenv("STAND_IN_ARCHITECTURE");
  return other ? atoi(other) : CAPABILITY;
}

Kernels kernels_in(const Image& cubin) {
  constexpr unsigned char IS_KERNEL = 0x10;
  const Elf64_Ehdr& header = cubin.header();
  require(header.e_machine == EM_CUDA, INVALID_IMAGE);
  unsigned capability = header.e_flags >> (header.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
  require(capability == CAPABILITY, NO_BINARY_FOR_GPU);

  Kernels kernels;
  cubin.for_each_symbol([&](const std::string& name, const Elf64_Sym& symbol) {
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_other & IS_KERNEL) kernels[name] = 0;
  });
  cubin.for_each_section([&](const std::string& name, const Elf64_Shdr& section) {
    for (auto& [kernel, static_shared] : kernels) {
      if (name != ".nv.shared." + kernel || section.sh_size <= RESERVED_SHARED) continue;
      static_shared = section.sh_size - RESERVED_SHARED;
    }
  });
  return kernels;
}

}  // namespace stand_in
