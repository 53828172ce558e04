// The stand-in's verbs for the card itself, its protection domains and its memory regions.

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>

#include <algorithm>

#include "verbs.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace card {

Card& the_card() {
  static Card& card = *[] {
    auto card = new Card;
    EXPECT(getrandom(&card->address, 8, 0) == 8, "there are no random numbers");
    // Numbers differ between cards, so that one end's cannot pass for the other's.
    card->next_number = 0x100 + card->address % 0x40000;
    // As with a real provider, neither its folder nor its name is one that the loader would try.
    std::string folder = control("_LACKS") == "symbol" ? "/lacks-symbol" : "/providers";
    std::string file = control("_FOLDER") + folder + "/lib" + control("") + "-rdmav99.so";
    void* library = dlopen(file.c_str(), RTLD_NOW);
    EXPECT(library, "%s", dlerror());
    card->provider = reinterpret_cast<Provider* (*)()>(dlsym(library, "stand_in_provider"))();
    start_wire(*card);
    return card;
  }();
  return card;
}

Buffer::Buffer(Domain* domain, size_t bytes, size_t alignment, u64 kind) : bytes(bytes), kind(kind) {
  if (domain && domain->parent.alloc) {
    void* given = domain->parent.alloc(domain, domain->parent.pd_context, bytes, alignment, kind);
    if (given != IBV_ALLOCATOR_USE_DEFAULT) {
      EXPECT(u64(given) % alignment == 0, "an allocator's %p is not aligned to %zu", given,
             alignment);
      start = static_cast<char*>(given), allocator = domain;
      return;
    }
  }
  void* zeros = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros != MAP_FAILED) start = static_cast<char*>(zeros);
}

Buffer::~Buffer() {
  if (start && allocator) {
    allocator->parent.free(allocator, allocator->parent.pd_context, start, kind);
  }
  if (start && !allocator) munmap(start, bytes);
}

// Asks whichever stand-in for a GPU's driver is loaded, which so learns that the card has the memory.
static bool is_gpu_memory(void* start) {
  for (const char* name : {"libcuda.so.1", "libamdhip64.so.6"}) {
    void* driver = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    void* ask = driver ? dlsym(driver, "stand_in_share_with_card") : nullptr;
    if (ask && reinterpret_cast<bool (*)(void*)>(ask)(start)) return true;
  }
  return false;
}

bool Buffer::is_on_gpu() const { return allocator && is_gpu_memory(start); }

// Whether a test has taken away this `way` of registering a GPU's memory.
static bool refuses(const char* way) { return control("_REFUSES").find(way) != std::string::npos; }

static ibv_pd* alloc_parent_domain(ibv_context* context, ibv_parent_domain_init_attr* wanted) {
  if (control("") == "bnxt_re") return refuse(EOPNOTSUPP);
  constexpr u32 ALLOCATORS = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
  constexpr u32 TAG = IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
  if (!wanted->pd || wanted->comp_mask & ~(ALLOCATORS | TAG)) return refuse(EINVAL);
  Lock lock(the_card().lock);
  auto domain = new Domain(*static_cast<Domain*>(wanted->pd));
  domain->users = 0, domain->root->users++, domain->parent = *wanted;
  if (!(wanted->comp_mask & ALLOCATORS)) domain->parent.alloc = nullptr;
  if (!(wanted->comp_mask & TAG)) domain->parent.pd_context = nullptr;
  return domain;
}

void add_queue_operations(Context&);

}  // namespace card

using namespace card;

// Every store to I/O memory by a kernel on the stand-in CUDA driver comes here. A word that a
// thread polled could be overwritten unseen, since queues share their doorbells.
EXPORT bool stand_in_doorbell(void* address, u64 value) {
  Card& card = the_card();
  Lock lock(card.lock);
  for (Context* context : card.contexts) {
    if (u64(address) - u64(context->doorbells) >= Context::DOORBELL_PAGES * PAGE) continue;
    card.provider->ring(*context, static_cast<char*>(address), value);
    return true;
  }
  return false;
}

int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device device = [] {
    ibv_device device = {};
    (control("") + "_0").copy(device.name, sizeof device.name - 1);
    return device;
  }();
  static ibv_device* list[] = {&device, nullptr};
  if (count) *count = 1;
  return list;
}

void ibv_free_device_list(ibv_device**) {}
const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
  Card& card = the_card();
  auto context = new Context();
  context->sz = sizeof(verbs_context);
  context->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  context->context.device = device;
  context->context.cmd_fd = -1;
  context->context.async_fd = eventfd(0, EFD_CLOEXEC);
  context->context.num_comp_vectors = 1;
  context->alloc_parent_domain = alloc_parent_domain;
  add_queue_operations(*context);
  card.provider->drive(*context);
  context->doorbells = static_cast<char*>(
      mmap(nullptr, Context::DOORBELL_PAGES * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  Lock lock(card.lock);
  card.contexts.push_back(context);
  return &context->context;
}

int ibv_close_device(ibv_context* closed) {
  Card& card = the_card();
  Lock lock(card.lock);
  Context* context = &Context::of(closed);
  for (auto [number, qp] : card.queues) {
    EXPECT(qp->context != closed, "a device was closed before its queue pair %#x", number);
  }
  card.contexts.erase(std::find(card.contexts.begin(), card.contexts.end(), context));
  munmap(context->doorbells, Context::DOORBELL_PAGES * PAGE);
  close(closed->async_fd);
  delete context;
  return 0;
}

int ibv_query_device(ibv_context*, ibv_device_attr* device) {
  std::string name = control("");
  *device = {};
  strcpy(device->fw_ver, "model");
  device->vendor_id = name == "mlx5" ? 0x02c9 : name == "bnxt_re" ? 0x14e4 : 0x1dd8;
  device->vendor_part_id = name == "mlx5" ? 0x1021 : name == "bnxt_re" ? 0x1760 : 0x1002;
  if (!control("_PART").empty()) device->vendor_part_id = stoi(control("_PART"), nullptr, 16);
  device->node_guid = the_card().address;
  device->max_mr_size = ~u64(0), device->page_size_cap = PAGE;
  device->max_qp = device->max_cq = device->max_mr = device->max_pd = 1 << 16;
  device->max_qp_wr = 1 << 15, device->max_cqe = 1 << 20, device->max_sge = 2;
  device->max_qp_rd_atom = device->max_qp_init_rd_atom = 16;
  device->max_pkeys = device->phys_port_cnt = 1;
  return 0;
}

int ibv_query_port(ibv_context*, u8 number, _compat_ibv_port_attr* old) {
  if (number != 1) return EINVAL;
  auto port = reinterpret_cast<ibv_port_attr*>(old);
  port->state = IBV_PORT_ACTIVE, port->link_layer = IBV_LINK_LAYER_ETHERNET;
  // They differ, so that packets cannot be counted by the wrong one.
  port->max_mtu = IBV_MTU_4096, port->active_mtu = IBV_MTU_1024;
  port->gid_tbl_len = 1, port->pkey_tbl_len = partition_keys().size();
  port->max_msg_sz = longest_request();
  return 0;
}

int ibv_query_gid(ibv_context*, u8 port, int index, ibv_gid* gid) {
  if (port != 1 || index != 0) return errno = EINVAL, -1;
  *gid = {{0xfd}};
  gid->global.interface_id = the_card().address;
  return 0;
}

int ibv_query_pkey(ibv_context*, u8 port, int index, __be16* key) {
  if (port != 1 || index < 0 || size_t(index) >= partition_keys().size()) return errno = EINVAL, -1;
  *key = htobe16(partition_keys()[index]);
  return 0;
}

int ibv_get_async_event(ibv_context*, ibv_async_event*) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(ibv_async_event*) {}

const char* ibv_wc_status_str(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS: return "success";
    case IBV_WC_LOC_PROT_ERR: return "local protection error";
    case IBV_WC_WR_FLUSH_ERR: return "Work Request Flushed Error";
    case IBV_WC_REM_ACCESS_ERR: return "remote access error";
    case IBV_WC_RETRY_EXC_ERR: return "transport retry counter exceeded";
    case IBV_WC_RNR_RETRY_EXC_ERR: return "RNR retry counter exceeded";
    default: return "unknown";
  }
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  auto domain = new Domain();
  domain->context = context;
  return domain;
}

int ibv_dealloc_pd(ibv_pd* pd) {
  Lock lock(the_card().lock);
  auto domain = static_cast<Domain*>(pd);
  EXPECT(domain->users == 0, "a domain was freed before %d of its objects", domain->users);
  if (domain->root != domain) domain->root->users--;
  delete domain;
  return 0;
}

static ibv_mr* add_region(ibv_pd* pd, void* start, size_t bytes, u64 iova, unsigned access) {
  bool writable = access & IBV_ACCESS_LOCAL_WRITE || !(access & IBV_ACCESS_REMOTE_WRITE);
  if (bytes == 0 || !writable) return refuse(EINVAL);
  Card& card = the_card();
  Lock lock(card.lock);
  u32 key = card.next_number++ << 8;
  auto region = new Region{{pd->context, pd, start, bytes, 0, key | 0x11, key | 0x22}, iova, access};
  static_cast<Domain*>(pd)->users++;
  return card.local_keys[region->lkey] = card.remote_keys[region->rkey] = region;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, size_t bytes, u64 iova, unsigned access) {
  if (is_gpu_memory(start) && refuses("peer-memory")) return refuse(EFAULT);
  return add_region(pd, start, bytes, iova, access);
}

// The stand-in driver's memory is mapped at the GPU's own addresses, so `iova` leads to it.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, u64 offset, size_t bytes, u64 iova, int file, int access) {
  if (refuses("dma-buf")) return refuse(EOPNOTSUPP);
  if (fcntl(file, F_GETFD) < 0) return refuse(EBADF);
  if (offset % PAGE != iova % PAGE) return refuse(EINVAL);
  return add_region(pd, reinterpret_cast<void*>(iova), bytes, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* start, size_t bytes, int access) {
  return ibv_reg_mr_iova2(pd, start, bytes, u64(start), access);
}

int ibv_dereg_mr(ibv_mr* region) {
  Card& card = the_card();
  Lock lock(card.lock);
  for (auto [number, qp] : card.queues) place_late_writes(*qp);
  card.local_keys[region->lkey] = card.remote_keys[region->rkey] = nullptr;
  static_cast<Domain*>(region->pd)->users--;
  delete static_cast<Region*>(region);
  return 0;
}

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* to) {
  if (!to->is_global) return refuse(EINVAL);
  return new Ah{{pd->context, pd, 0}, to->grh.dgid.global.interface_id};
}

int ibv_destroy_ah(ibv_ah* handle) { return delete static_cast<Ah*>(handle), 0; }
