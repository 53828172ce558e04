// A stand-in for cuBLAS's GEMMs, which holds its callers to what the manual asks of them.
//
// What cuBLAS can check is refused with its status. What would go wrong on the GPU, such as a host
// array where a device array belongs or a matrix out of bounds, becomes the context's sticky error.
// VERSION is the release to imitate, as cublasGetVersion gives it.

#include <algorithm>
#include <cstdio>
#include <vector>

#include "../core/driver.h"
#include "../numbers.h"

namespace stand_in {
namespace {

enum class Status { SUCCESS = 0, UNINITIALIZED = 1, INVALID = 7, FAILED = 13, UNSUPPORTED = 15 };
enum Type { F32 = 0, F16 = 2, BF16 = 14 };
constexpr int COMPUTE_32F = 68, COMPUTE_32F_PEDANTIC = 69;

struct Blas {
  Context* context;
  void* stream = nullptr;
};

auto& handles = *new Handles<Blas>;

struct Violation {
  Status status;
  const char* why;
};

void ensure(bool condition, const char* why, Status status = Status::INVALID) {
  if (!condition) throw Violation{status, why};
}

template <class Body>
Status with_handle(Blas* handle, Body body) {
  Status status = Status::SUCCESS;
  int error = in_context([&](Context& context) {
    try {
      ensure(handles.live.count(handle), "the handle is not open", Status::UNINITIALIZED);
      ensure(handle->context == &context, "the handle belongs to another device");
      body();
    } catch (Violation violation) {
      fprintf(stderr, "stand-in: cuBLAS: %s\n", violation.why);
      status = violation.status;
    }
  });
  return error ? Status::FAILED : status;
}

template <class T>
const T* on_host(const T* array) {
  ensure(array && device_of(array) < 0, "sizes and scalars must be on the host");
  return array;
}

void ensure_on_device(const Context& context, const void* start, size_t bytes, size_t alignment) {
  ensure(device_of(start) == context.device, "a matrix or pointer array is not on this device");
  ensure(uintptr_t(start) % alignment == 0, "a matrix or pointer array is misaligned");
  try {
    space_of(start, bytes);
  } catch (Error) {
    ensure(false, "a matrix or pointer array runs past its allocation");
  }
}

// C (m × n) = alpha · op(A) (m × k) · op(B) (k × n) + beta · C, all stored by columns.
struct Gemm {
  int transpose_a, transpose_b, m, n, k, lda, ldb, ldc;
  float alpha, beta;
  int type;
  const void *a, *b;
  void* c;

  size_t element() const { return type == F32 ? 4 : 2; }

  void check_sizes() const {
    ensure(unsigned(transpose_a) <= 2 && unsigned(transpose_b) <= 2, "an unknown operation");
    ensure(m >= 0 && n >= 0 && k >= 0, "a negative size");
    ensure(lda >= std::max(1, transpose_a ? k : m), "lda is too small");
    ensure(ldb >= std::max(1, transpose_b ? n : k), "ldb is too small");
    ensure(ldc >= std::max(1, m), "ldc is too small");
  }

  void check_matrices(const Context& context, size_t alignment) const {
    auto check = [&](const void* start, size_t rows, size_t columns, size_t ld, bool transposed) {
      if (transposed) std::swap(rows, columns);
      if (rows == 0 || columns == 0) return;
      ensure_on_device(context, start, ((columns - 1) * ld + rows) * element(), alignment);
    };
    if (m == 0 || n == 0) return;
    check(a, m, k, lda, transpose_a);
    check(b, k, n, ldb, transpose_b);
    check(c, m, n, ldc, false);
  }

  // `count` vectors of k elements, end to end.
  template <class T>
  std::vector<float> gather(const void* matrix, size_t count, size_t ld, bool contiguous) const {
    std::vector<float> vectors(count * k);
    for (size_t i = 0; i < count; i++) {
      for (size_t l = 0; l < size_t(k); l++) {
        size_t index = contiguous ? i * ld + l : l * ld + i;
        vectors[i * k + l] = tenon::widen(static_cast<const T*>(matrix)[index]);
      }
    }
    return vectors;
  }

  template <class T>
  void multiply() const {
    auto rows = gather<T>(a, m, lda, transpose_a), columns = gather<T>(b, n, ldb, !transpose_b);
    for (size_t j = 0; j < size_t(n); j++) {
      for (size_t i = 0; i < size_t(m); i++) {
        const float *row = rows.data() + i * k, *column = columns.data() + j * k;
        float sum = 0;
        for (int l = 0; l < k; l++) sum += row[l] * column[l];
        T& out = static_cast<T*>(c)[j * ldc + i];
        out = tenon::narrow<T>(alpha * sum + (beta == 0 ? 0 : beta * tenon::widen(out)));
      }
    }
  }

  void run() const {
    if (m == 0 || n == 0) return;
    if (type == F32) multiply<float>();
    if (type == F16) multiply<tenon::f16>();
    if (type == BF16) multiply<tenon::bf16>();
  }
};

void check_types(int a, int b, int c, int compute) {
  ensure(a == b && a == c && (a == F32 || a == F16 || a == BF16) &&
             (compute == COMPUTE_32F || compute == COMPUTE_32F_PEDANTIC),
         "A, B and C must all be f16, bf16 or f32, and be summed in f32", Status::UNSUPPORTED);
}

// Runs the GEMMs that `find` returns. It is called when the stream gets there, as only then may
// the device's memory be read.
template <class Find>
void enqueue_gemms(const Blas& handle, Find find) {
  enqueue(handle.stream, [context = handle.context, find] {
    try {
      std::unique_lock guard(lock);
      std::vector<Gemm> gemms = find(*context);
      guard.unlock();
      for (auto& gemm : gemms) gemm.run();
    } catch (Violation violation) {
      context->set_sticky_error(ILLEGAL_ADDRESS, std::string("cuBLAS: ") + violation.why);
    }
  });
}

}  // namespace

extern "C" {

Status cublasCreate_v2(Blas** handle) {
  int error = in_context([&](Context& context) {
    *handle = handles.add(std::make_shared<Blas>(Blas{&context}));
  });
  return error ? Status::UNINITIALIZED : Status::SUCCESS;
}

Status cublasDestroy_v2(Blas* handle) {
  return with_handle(handle, [&] {
    drain(*handle->context);
    handles.live.erase(handle);
  });
}

Status cublasSetStream_v2(Blas* handle, void* stream) {
  return with_handle(handle, [&] { handle->stream = stream; });
}

// Sums are in f32 in any mode.
Status cublasSetMathMode(Blas* handle, int) {
  return with_handle(handle, [] {});
}

Status cublasGetVersion_v2(Blas*, int* version) {
  *version = VERSION;
  return Status::SUCCESS;
}

Status cublasGetProperty(unsigned which, int* value) {
  constexpr int PARTS[] = {VERSION / 10000, VERSION / 100 % 100, VERSION % 100};
  if (which > 2) return Status::INVALID;
  *value = PARTS[which];
  return Status::SUCCESS;
}

Status cublasGemmEx(Blas* handle, int transpose_a, int transpose_b, int m, int n, int k,
                    const float* alpha, const void* a, int a_type, int lda, const void* b,
                    int b_type, int ldb, const float* beta, void* c, int c_type, int ldc,
                    int compute, int /* algorithm */) {
  return with_handle(handle, [&] {
    check_types(a_type, b_type, c_type, compute);
    Gemm gemm{transpose_a,     transpose_b,    m,      n, k, lda, ldb, ldc,
              *on_host(alpha), *on_host(beta), a_type, a, b, c};
    gemm.check_sizes();
    enqueue_gemms(*handle, [gemm](const Context& context) {
      gemm.check_matrices(context, gemm.element());
      return std::vector{gemm};
    });
  });
}

#if VERSION >= 120500
Status cublasGemmGroupedBatchedEx(Blas* handle, const int* transpose_a, const int* transpose_b,
                                  const int* m, const int* n, const int* k, const float* alpha,
                                  const void* const* a, int a_type, const int* lda,
                                  const void* const* b, int b_type, const int* ldb,
                                  const float* beta, void* const* c, int c_type, const int* ldc,
                                  int groups, const int* group_sizes, int compute) {
  return with_handle(handle, [&] {
    check_types(a_type, b_type, c_type, compute);
    ensure(groups >= 0, "a negative number of groups");
    std::vector<Gemm> gemms;
    for (int g = 0; g < groups; g++) {
      auto of = [g](auto* array) { return on_host(array)[g]; };
      Gemm gemm{of(transpose_a), of(transpose_b), of(m),     of(n),    of(k), of(lda),
                of(ldb),         of(ldc),         of(alpha), of(beta), a_type};
      gemm.check_sizes();
      ensure(of(group_sizes) >= 0, "a group of negative size");
      gemms.insert(gemms.end(), of(group_sizes), gemm);
    }
    if (gemms.empty()) return;
    enqueue_gemms(*handle, [=](const Context& context) {
      for (const void* const* array : {a, b, static_cast<const void* const*>(c)}) {
        ensure_on_device(context, array, gemms.size() * sizeof(void*), sizeof(void*));
      }
      auto found = gemms;
      for (size_t i = 0; i < found.size(); i++) {
        Gemm& gemm = found[i];
        gemm.a = a[i], gemm.b = b[i], gemm.c = c[i];
        // The manual's rule for the pointers in the arrays.
        gemm.check_matrices(context, gemm.k % 8 == 0 ? 16 : gemm.k % 2 == 0 ? 4 : gemm.element());
      }
      return found;
    });
  });
}
#endif

}  // extern "C"
}  // namespace stand_in
