// What a vendor's compiler makes. Both make ELF files.

#pragma once

#include <elf.h>

#include <cstring>
#include <vector>

#include "driver.h"

namespace stand_in {

class Image {
 public:
  explicit Image(const void* start) : start_(static_cast<const char*>(start)) {
    require(start_ && strncmp(start_, ELFMAG, SELFMAG) == 0, INVALID_IMAGE);
  }

  const Elf64_Ehdr& header() const { return *at<Elf64_Ehdr>(0); }

  // Calls `visit` with each section's name and header.
  template <class Visit>
  void for_each_section(Visit visit) const {
    for (size_t i = 0; i < header().e_shnum; i++) {
      visit(name_in(header().e_shstrndx, section(i).sh_name), section(i));
    }
  }

  // The same for each symbol.
  template <class Visit>
  void for_each_symbol(Visit visit) const {
    for_each_section([&](const std::string&, const Elf64_Shdr& table) {
      if (table.sh_type != SHT_SYMTAB) return;
      auto symbols = at<Elf64_Sym>(table.sh_offset);
      for (size_t i = 0; i < table.sh_size / sizeof *symbols; i++) {
        visit(name_in(table.sh_link, symbols[i].st_name), symbols[i]);
      }
    });
  }

  // The first bytes of a variable.
  template <class T>
  T value_of(const Elf64_Sym& symbol) const {
    const Elf64_Shdr& home = section(symbol.st_shndx);
    T value = {};
    if (home.sh_type == SHT_NOBITS) return value;
    memcpy(&value, start_ + home.sh_offset + (symbol.st_value - home.sh_addr), sizeof value);
    return value;
  }

  // The `KIND` of the `rma.cuh` that it was compiled with.
  uint64_t rma_kind() const {
    uint64_t kind = 0;
    for_each_symbol([&](const std::string& name, const Elf64_Sym& symbol) {
      if (name == "tenon_rma_kind") kind = value_of<uint64_t>(symbol);
    });
    return kind;
  }

 private:
  template <class T>
  const T* at(size_t offset) const {
    return reinterpret_cast<const T*>(start_ + offset);
  }

  const Elf64_Shdr& section(size_t index) const { return at<Elf64_Shdr>(header().e_shoff)[index]; }

  std::string name_in(size_t strings, size_t offset) const {
    return start_ + section(strings).sh_offset + offset;
  }

  const char* start_;
};

// The bytes of static shared memory of each kernel, by its name.
using Kernels = std::map<std::string, unsigned>;

// Each vendor's chip.cc defines this. It throws unless the image is for the chip that is modelled.
Kernels kernels_in(const Image&);

}  // namespace stand_in
