/* The special operators, behind a C interface that knows nothing of TensorRT. Their schemas are in edgesod/ops/.
 *
 * Tensors are dense and row-major, and an operator's tensors are all FP32 or all FP16. Arithmetic is FP32.
 * A function that returns int gives 0 on success; after a failure, edgesod_last_error() says why.
 */
#ifndef EDGESOD_H
#define EDGESOD_H

#include <stddef.h>
#include <stdint.h>

#define EDGESOD_API __attribute__((visibility("default")))
#define EDGESOD_MAX_RANK 8

#ifdef __cplusplus
extern "C" {
#endif

typedef struct EdgesodOperator EdgesodOperator;

typedef struct {
  int32_t rank;
  int64_t sides[EDGESOD_MAX_RANK];
} EdgesodShape;

typedef struct {
  const char* name;
  int32_t is_float; /* the values are float, else int32_t */
  int32_t count;
  const void* values;
} EdgesodAttribute;

typedef struct {
  const char* name;
  int32_t attribute_count;
  const EdgesodAttribute* attributes; /* all are required; their values are NULL here */
} EdgesodSchema;

/* The index-th operator, or NULL after the last. */
EDGESOD_API const EdgesodSchema* edgesod_schema(int32_t index);

/* The message of this thread's last failure. */
EDGESOD_API const char* edgesod_last_error(void);

/* These four make no CUDA call. Creation gives NULL on failure. All outputs of an operator have one shape. */
EDGESOD_API EdgesodOperator* edgesod_create(const char* name, const EdgesodAttribute* attributes, int32_t count);
EDGESOD_API int32_t edgesod_output_count(const EdgesodOperator* op);
EDGESOD_API int edgesod_output_shape(const EdgesodOperator* op, const EdgesodShape* inputs, int32_t count,
                                     EdgesodShape* output);
EDGESOD_API int edgesod_workspace(const EdgesodOperator* op, const EdgesodShape* inputs, int32_t count, size_t* bytes);

/* Plans for the current device, and may allocate. A call that repeats the last one does nothing. */
EDGESOD_API int edgesod_prepare(EdgesodOperator* op, const EdgesodShape* inputs, int32_t count, int32_t is_half);

/* Only launches kernels, so it may be captured in a CUDA graph. An operator serves one stream at a time. */
EDGESOD_API int edgesod_enqueue(EdgesodOperator* op, const void* const* inputs, void* const* outputs, void* workspace,
                                void* stream);

EDGESOD_API void edgesod_destroy(EdgesodOperator* op);

#ifdef __cplusplus
}
#endif
#endif
