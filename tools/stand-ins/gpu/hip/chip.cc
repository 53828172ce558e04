// Reads code objects, after LLVM's "User Guide for AMDGPU Backend".

#include "../core/image.h"

namespace stand_in {

Kernels kernels_in(const Image& code) {
  constexpr unsigned GFX90A = 0x3f, GFX942 = 0x4c;
  require(code.header().e_machine == EM_AMDGPU, INVALID_IMAGE);
  unsigned machine = code.header().e_flags & 0xff;
  std::string chip = chip_name();
  require((machine == GFX90A && chip == "gfx90a") || (machine == GFX942 && chip == "gfx942"),
          NO_BINARY_FOR_GPU);

  // A kernel's descriptor is called NAME.kd, and starts with the size of its static shared memory.
  Kernels kernels;
  code.for_each_symbol([&](const std::string& name, const Elf64_Sym& symbol) {
    size_t dot = name.rfind('.');
    if (dot == name.npos || name.substr(dot) != ".kd") return;
    kernels[name.substr(0, dot)] = code.value_of<uint32_t>(symbol);
  });
  return kernels;
}

}  // namespace stand_in
