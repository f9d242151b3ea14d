// This is the kernels' C interface. It knows no framework, and every device implements the same signatures.
//
// A kernel allocates nothing and keeps no state: the caller passes outputs and a workspace of the
// size that `<kernel>_workspace` gives. Pointers in the argument structs are device pointers to
// dense row-major arrays; all other fields are known on the host. Indices in device arrays (token
// ids, blocks, experts, lengths) are trusted. Sums are always accumulated in float32.
//
// A step is one forward pass over a batch, and a slot is one sequence's place in that batch. A tower is a
// vision encoder. MLA is multi-head latent attention, where `rank` is the width of the cached latent. SAM is
// the image encoder of Segment Anything.
//
// Python reads the enums, structs and kernels of this file with regular expressions, so keep their form
// plain: see fastdeploy_vl/ops/limits.py and tools/gpu_check/header.py.
#ifndef FDVL_OPS_H_
#define FDVL_OPS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { FDVL_BLOCK_SIZE = 64 };  // tokens in a block of the KV cache
enum { FDVL_GROUP_SIZE = 32 };  // inputs in a group of a quantized matrix
enum { FDVL_RANK_STEP = 16 };   // ranks in a strip of a LoRA factor
enum { FDVL_STEP_DEPTH = 4 };   // inputs in a step of a compact panel

typedef enum {
  FDVL_OK,
  FDVL_UNSUPPORTED,    // this device's kernel does not take these types or shapes; nothing ran
  FDVL_LAUNCH_FAILED,  // see fdvl_cuda_last_error
} FdvlStatus;

// FDVL_UINT8 and FDVL_UINT4 are only for quantized matrices: weight = code * scale + offset, with unsigned
// codes. In either layout, such a matrix is like one of float32 whose `in` rows are replaced by rows of
// 32-bit words. A word holds the codes of 4 or 8 consecutive inputs, lowest bits first, or a bfloat16 scale
// (low half) and offset (high half). Inputs are padded to whole groups; the padding's codes mean nothing.
typedef enum {
  FDVL_FLOAT32,
  FDVL_BFLOAT16,
  FDVL_FLOAT16,
  FDVL_UINT8,  // 8 rows of codes for each group; at the very end, one row of scales and offsets
  FDVL_UINT4,  // for each group, 4 rows of codes and then its row of scales and offsets
} FdvlDType;

typedef enum {
  FDVL_IDENTITY,
  FDVL_SILU,
  FDVL_GELU,
  FDVL_GELU_TANH,
  FDVL_QUICK_GELU,  // CLIP's x * sigmoid(1.702 * x)
} FdvlActivation;

typedef enum {
  // The matrix is [groups, in, out]. A gated one is [groups, in, 2 * out], with the gate's columns first.
  FDVL_IN_OUT,
  // The matrix is [groups, panels, in / run, width, run], padded with zeros. A panel is a strip of
  // `fdvl_cpu_panel_width()` columns, and `run` is 2 for bfloat16 and otherwise 1. A gated matrix has all the
  // gate's panels first, and then the others.
  FDVL_PANELS,
  // The matrix is bfloat16 panels as `fdvl_cpu_compact` leaves them. They give the same weights and products,
  // bit for bit, from about three quarters of the bytes. `in` is a multiple of FDVL_STEP_DEPTH.
  FDVL_COMPACT_PANELS,
} FdvlLayout;

typedef struct {
  void* stream;     // unused on the CPU
  void* workspace;  // aligned to 64 bytes; holds nothing between calls
  int32_t threads;  // CPU only
  // On the CPU, this makes GEMMs and attention round their inputs to 16-bit integers, which moves a result by
  // about 3e-4 of its size. The attention of decoding slots is exempt, and so is a GEMM with `float_out`,
  // such as a router's.
  int32_t use_int16;
} FdvlContext;

// Describes `groups` matrices of one shape: one for each expert, one for each head, or a single one.
typedef struct {
  const void* data;
  FdvlDType dtype;
  FdvlLayout layout;
  int32_t groups;
  int32_t in;
  int32_t out;
  int32_t gated;  // the product is activation(x @ gate) * (x @ up)
} FdvlMatrix;

// Describes a matrix's LoRA adapters. A row's product gains x @ down @ up, with the factors of the row's
// adapter. The matrix's columns, a gate's first, are up to three fused layers, which are called parts. Each
// part has its own `down`.
typedef struct {
  const int32_t* adapters;  // [rows], with -1 for none; null if the matrix has no updates
  const int32_t* ranks;     // [adapters]: the rest of `rank` is zeros
  const void* down;         // [adapters, groups, parts, rank / FDVL_RANK_STEP, in, FDVL_RANK_STEP]
  const void* up;           // [adapters, groups, rank, columns rounded up to FDVL_RANK_STEP]
  FdvlDType dtype;
  int32_t one_adapter;  // `adapters` has a single entry, for all rows
  int32_t parts;
  int32_t rank;
  int32_t second_part;  // its first column, or the number of columns if there is no such part
  int32_t third_part;   // as for second_part
} FdvlLowRank;

// Describes the sequences of one step, as FastDeploy's ForwardMeta has them. Slot s owns the packed tokens
// from cu_seqlens_q[s] on, and is idle if it has none. A token that no slot owns is padding: it never
// reaches the KV cache, and its outputs are zero.
typedef struct {
  const int32_t* cu_seqlens_q;        // [slots + 1]
  const int32_t* seq_lens_this_time;  // [slots] new tokens
  const int32_t* seq_lens_encoder;    // [slots] positive while prefilling, 0 while decoding
  const int32_t* seq_lens_decoder;    // [slots] tokens that the cache held before this step
  const int32_t* block_tables;        // [slots, max_blocks]
  int32_t slots;
  int32_t tokens;      // packed rows, padding included; bounds every seq_lens_this_time
  int32_t max_blocks;  // bounds every sequence's length
} FdvlStep;

// out = table[ids]
typedef struct {
  const int32_t* ids;  // [rows]
  const void* table;   // [vocabulary, width]
  void* out;           // [rows, width]
  FdvlDType dtype;
  FdvlDType table_dtype;
  int32_t rows;
  int32_t width;
} FdvlEmbed;

// out = activation(x @ weight + bias) + residual, for each group.
typedef struct {
  const void* x;  // [rows, groups, in]
  FdvlMatrix weight;
  const float* bias;     // [out], gated [2 * out], or null; the groups share it
  const void* residual;  // like out, or null
  void* out;             // [rows, groups, out]
  FdvlDType dtype;
  FdvlActivation activation;
  int32_t rows;
  int32_t float_out;  // `out` is float32, whatever `dtype` is
  FdvlLowRank low_rank;
} FdvlLinear;

// Copies the matrix's columns `ids`, which are the embeddings of a model that ties them to its LM head.
typedef struct {
  const int32_t* ids;  // [rows]
  FdvlMatrix matrix;
  float* out;  // [rows, in]
  int32_t rows;
} FdvlColumns;

// sum = x + residual; out = norm(sum) * weight + bias
typedef struct {
  const void* x;         // [rows, width]
  const void* residual;  // like x, or null, and then sum is not written
  const float* weight;   // [width]
  const float* bias;     // [width] for LayerNorm, null for RMSNorm
  void* out;
  void* sum;
  FdvlDType dtype;
  int32_t rows;
  int32_t width;
  float epsilon;
} FdvlNorm;

// A token attends to the tokens of its own sequence: to all of them, unless there is a `prefix`.
typedef struct {
  const void* qkv;            // [tokens, 3, heads, head_dim]
  const int32_t* cu_seqlens;  // [sequences + 1], from 0 to tokens
  void* out;                  // [tokens, heads, head_dim]
  FdvlDType dtype;
  int32_t tokens;
  int32_t sequences;
  int32_t heads;
  int32_t head_dim;
  float scale;
  // If it is positive, a token sees the sequence's first `prefix` tokens, itself, and those before it.
  int32_t prefix;
  // If `window` is positive, SAM's relative positions apply; only the CPU has them. Each sequence is then a
  // square with that side, row by row. A score gains the unscaled query times
  // row_table[query's row - key's row + window - 1], and the same for the columns.
  int32_t window;
  const float* row_table;  // [2 * window - 1, head_dim]
  const float* column_table;
} FdvlVarlenAttention;

// Computes attention in which a key is a head's own part and then a part that all heads share. This serves
// SAM, and MLA with its keys and values expanded. With `causal`, a sequence's queries are its last tokens.
typedef struct {
  const void* query;            // [tokens, heads, own_dim + shared_dim]
  const void* keys_values;      // [keys, heads, own_dim + value_dim]
  const void* shared_keys;      // [keys, shared_width], of which the last shared_dim count
  const int32_t* cu_seqlens_q;  // [sequences + 1], from 0 to tokens
  const int32_t* cu_seqlens_k;  // [sequences + 1], from 0 to keys
  void* out;                    // [tokens, heads, value_dim]
  FdvlDType dtype;
  int32_t tokens;
  int32_t sequences;
  int32_t heads;
  int32_t own_dim;
  int32_t shared_dim;
  int32_t shared_width;
  int32_t value_dim;
  int32_t causal;
  float scale;
} FdvlSharedKeyAttention;

// Rotates the halves of each query and key head in place, for the towers.
typedef struct {
  void* qkv;             // [tokens, 3, heads, head_dim]
  const float* cos_sin;  // [tokens, 2, head_dim / 2]
  FdvlDType dtype;
  int32_t tokens;
  int32_t heads;
  int32_t head_dim;
} FdvlRotateQk;

// Rotates the halves of each query and key head, and appends keys and values to the cache.
typedef struct {
  const void* qkv;       // [tokens, heads + 2 * kv_heads, head_dim]
  const float* cos_sin;  // [tokens, 2, head_dim / 2]
  void* query;           // [tokens, heads, head_dim]
  void* key_cache;       // [blocks, kv_heads, FDVL_BLOCK_SIZE, head_dim]
  void* value_cache;
  FdvlStep step;
  FdvlDType dtype;
  FdvlDType cache_dtype;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
} FdvlRopeCache;

// Computes causal attention over the KV cache, which already holds this step's tokens.
// Cache slots past a sequence's end may hold anything, NaN included.
typedef struct {
  const void* query;  // [tokens, heads, head_dim]
  const void* key_cache;
  const void* value_cache;
  void* out;  // like query
  FdvlStep step;
  FdvlDType dtype;
  FdvlDType cache_dtype;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
  float scale;
} FdvlPagedAttention;

// Does for MLA what FdvlRopeCache does. It rotates neighbouring pairs, and normalises the latent.
typedef struct {
  const void* projected;     // [tokens, heads, nope_dim + rope_dim]: the rotary part is read
  const void* absorbed;      // [tokens, heads, rank]: the other part, times the key up-projection; or null
  const void* latent;        // [tokens, rank + rope_dim]
  const float* norm_weight;  // [rank]
  const float* cos_sin;      // [tokens, 2, rope_dim / 2]
  void* query;               // [tokens, heads, rank + rope_dim]; without `absorbed`, like `projected`
  void* cache;               // [blocks, 1, FDVL_BLOCK_SIZE, rank + rope_dim]
  FdvlStep step;
  FdvlDType dtype;
  FdvlDType cache_dtype;
  int32_t heads;
  int32_t rank;
  int32_t nope_dim;
  int32_t rope_dim;
  float epsilon;
} FdvlMlaRopeCache;

// Computes causal attention in which a cached row is every head's key, and the row's first `rank` entries
// are the value.
typedef struct {
  const void* query;  // [tokens, heads, rank + rope_dim]
  const void* cache;
  void* out;  // [tokens, heads, rank]
  FdvlStep step;
  FdvlDType dtype;
  FdvlDType cache_dtype;
  int32_t heads;
  int32_t rank;
  int32_t rope_dim;
  float scale;
} FdvlMlaAttention;

// Picks each token's experts, best first; in a tie the lower index wins. Only the best `top_groups` groups
// compete. A group's score is that of its best expert or, with a bias (noaux_tc), the sum of its best two.
typedef struct {
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts] or null; it sways the choice but not the weights
  int32_t* ids;         // [tokens, top_k]
  float* weights;       // [tokens, top_k]
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  int32_t groups;
  int32_t top_groups;
  int32_t sigmoid;    // otherwise softmax
  int32_t normalize;  // the weights sum to 1 before scaling
  float scale;
} FdvlMoeRoute;

// out = shared + sum over k of weights[k] * SwiGLU expert ids[k] (x), added in the order of k.
typedef struct {
  const void* x;         // [tokens, hidden]
  const int32_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  FdvlMatrix gate_up;
  FdvlMatrix down;
  const void* shared;  // like x, or null
  void* out;           // like x
  FdvlDType dtype;
  int32_t tokens;
  int32_t top_k;
  FdvlLowRank gate_up_low_rank;  // its rows are the tokens
  FdvlLowRank down_low_rank;     // its rows are the tokens
} FdvlMoeExperts;

// Says how a row of logits becomes a token. Filters apply in the order top_k, top_p, min_p, and keep ties.
typedef struct {
  float temperature;  // 0 takes the best token, and in a tie the lowest id
  float top_p;
  float min_p;
  int32_t top_k;             // 0 keeps all
  int32_t key_low;           // the low half of 64 random bits, which alone decide the draw
  int32_t key_high;          // their high half
  int32_t forced;            // the token to take whatever the logits, or -1
  int32_t top;               // how many of the best tokens to report; -1 for no logprobs
  int32_t masked;            // whether its mask applies
  int32_t first_adjustment;  // where its adjustments begin; they name each token at most once
  int32_t end_adjustment;    // one past the last of them
} FdvlSampleRow;

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias
typedef struct {
  int32_t token;
  float penalty;
  float bias;
} FdvlAdjustment;

// A draw is a race of exponential clocks, one for each token. Unlike a draw along the cumulative sum, its
// winner seldom changes when the logits do in their last bits. Logprobs are those of the logits as given.
typedef struct {
  const float* logits;            // [rows, vocabulary]
  const FdvlSampleRow* settings;  // [rows]
  const FdvlAdjustment* adjustments;
  const int32_t* masks;  // [rows, vocabulary / 32 rounded up]: a bit for each allowed token, lowest first
  int32_t* ids;          // [rows, 1 + top]: the token, or -1 if the logits are not finite; then the best
  float* logprobs;       // like `ids`; entries that a row does not ask for are not written
  int32_t rows;
  int32_t vocabulary;
  int32_t top;  // the room for best tokens in each row of `ids` and `logprobs`
} FdvlSample;

#define FDVL_DECLARE_KERNEL(device, name, Args)                                    \
  FdvlStatus fdvl_##device##_##name(const Args* args, const FdvlContext* context); \
  size_t fdvl_##device##_##name##_workspace(const Args* args, int32_t threads);

// The CPU kernels take float32 activations, panels, any weight or cache type and any size.
// A token's result is the same, bit for bit, whatever else is in the batch and for any thread count.
// For a quantized matrix they round each group of inputs to 16-bit integers, on a scale of its own.
FDVL_DECLARE_KERNEL(cpu, embed, FdvlEmbed)
FDVL_DECLARE_KERNEL(cpu, linear, FdvlLinear)
FDVL_DECLARE_KERNEL(cpu, columns, FdvlColumns)
FDVL_DECLARE_KERNEL(cpu, norm, FdvlNorm)
FDVL_DECLARE_KERNEL(cpu, varlen_attention, FdvlVarlenAttention)
FDVL_DECLARE_KERNEL(cpu, rotate_qk, FdvlRotateQk)
FDVL_DECLARE_KERNEL(cpu, rope_cache, FdvlRopeCache)
FDVL_DECLARE_KERNEL(cpu, paged_attention, FdvlPagedAttention)
FDVL_DECLARE_KERNEL(cpu, mla_rope_cache, FdvlMlaRopeCache)
FDVL_DECLARE_KERNEL(cpu, mla_attention, FdvlMlaAttention)
FDVL_DECLARE_KERNEL(cpu, moe_route, FdvlMoeRoute)
FDVL_DECLARE_KERNEL(cpu, moe_experts, FdvlMoeExperts)
FDVL_DECLARE_KERNEL(cpu, sample, FdvlSample)

// `fdvl_cpu_obey` lets another thread pause or abandon the calling thread's later kernels. They read
// `*signal`, an FdvlSignal, between their tasks, which take some milliseconds each. They wait while it is
// FDVL_PAUSE. With FDVL_ABANDON they skip their tasks, so their outputs mean nothing.
typedef enum { FDVL_PROCEED, FDVL_PAUSE, FDVL_ABANDON } FdvlSignal;
void fdvl_cpu_obey(const int32_t* signal);

// Returns the number of columns in a panel, which depends on the instruction set.
int32_t fdvl_cpu_panel_width(void);

// Returns the bytes that each group of `panels` compact panels needs for the directory, which says where each
// panel starts and how it is coded. See cpu/gemm/compact.h.
size_t fdvl_cpu_directory_bytes(int32_t panels, int32_t in);

// Turns bfloat16 FDVL_PANELS into FDVL_COMPACT_PANELS in place, and returns how many bytes are still in use.
// `matrix` begins with room for the directory of all groups, and the panels follow.
size_t fdvl_cpu_compact(void* matrix, int32_t groups, int32_t panels, int32_t in);

// These are the sizes that the CUDA kernels take. The kernels and fastdeploy_vl/ops/limits.py read them here.
enum {
  FDVL_CUDA_WIDTH_MULTIPLE = 8,   // of inputs, embeddings, norms, experts, heads and their parts
  FDVL_CUDA_ROTARY_MULTIPLE = 4,  // of a head whose halves are rotated; MLA's rotary sizes are even
  FDVL_CUDA_MAX_NORM_WIDTH = 8192,
  FDVL_CUDA_MAX_HEAD_DIM = 128,    // and value_dim
  FDVL_CUDA_MAX_KEY_DIM = 192,     // own_dim + shared_dim
  FDVL_CUDA_SHORT_VALUE_DIM = 64,  // with a value_dim up to this, the next limit holds instead
  FDVL_CUDA_MAX_LONG_KEY_DIM = 224,
  FDVL_CUDA_LATENT_RANK = 512,  // mla_attention takes just these two
  FDVL_CUDA_LATENT_ROPE_DIM = 64,
  FDVL_CUDA_MAX_EXPERTS = 256,
};

// The CUDA kernels need sm_80 or newer. They take bfloat16 or float16 (one type for activations,
// cache and unquantized weights), FDVL_IN_OUT, and pointers aligned to 16 bytes.
// None waits for the device or sizes a launch from device data, so all can be captured in a CUDA graph.
FDVL_DECLARE_KERNEL(cuda, embed, FdvlEmbed)
FDVL_DECLARE_KERNEL(cuda, linear, FdvlLinear)
FDVL_DECLARE_KERNEL(cuda, norm, FdvlNorm)
FDVL_DECLARE_KERNEL(cuda, varlen_attention, FdvlVarlenAttention)
FDVL_DECLARE_KERNEL(cuda, shared_key_attention, FdvlSharedKeyAttention)
FDVL_DECLARE_KERNEL(cuda, rotate_qk, FdvlRotateQk)
FDVL_DECLARE_KERNEL(cuda, rope_cache, FdvlRopeCache)
FDVL_DECLARE_KERNEL(cuda, paged_attention, FdvlPagedAttention)
FDVL_DECLARE_KERNEL(cuda, mla_rope_cache, FdvlMlaRopeCache)
FDVL_DECLARE_KERNEL(cuda, mla_attention, FdvlMlaAttention)
FDVL_DECLARE_KERNEL(cuda, moe_route, FdvlMoeRoute)
FDVL_DECLARE_KERNEL(cuda, moe_experts, FdvlMoeExperts)
FDVL_DECLARE_KERNEL(cuda, sample, FdvlSample)

// Each thread has a current device, which must be that of the streams and graphs that it uses.
FdvlStatus fdvl_cuda_use_device(int32_t device);

// Uses the device and loads an empty kernel, so it fails only if none of this build's kernels can run
// there: for example, if the driver is older than the toolkit needs.
FdvlStatus fdvl_cuda_check_device(int32_t device);

// Makes a graph of the kernels that `calls` starts on the stream that it is given. They do not run, and
// the stream is a new one, so other threads may go on using the device.
FdvlStatus fdvl_cuda_capture(FdvlStatus (*calls)(void* stream, void* data), void* data, void** graph);
FdvlStatus fdvl_cuda_replay(void* graph, void* stream);
void fdvl_cuda_free_graph(void* graph);

// These copy in the stream's order. On return an upload has read the host's memory, and a download has
// written it, for which it waits for the stream.
FdvlStatus fdvl_cuda_upload(void* to, const void* from, size_t bytes, void* stream);
FdvlStatus fdvl_cuda_download(void* to, const void* from, size_t bytes, void* stream);

// Returns why the calling thread's last call failed.
const char* fdvl_cuda_last_error(void);

#ifdef __cplusplus
}
#endif

#endif  // FDVL_OPS_H_
