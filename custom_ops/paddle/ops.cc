// Registers the kernels as Paddle custom ops.
//
// Each function fills a struct of fdvl_ops.h from its tensors, and launches the kernel through call.h. Shapes
// are those of fdvl_ops.h, with all but the first axis of the activations flattened. The ops share one file,
// since each file costs seconds of compiling Paddle's headers on first use.
#include "call.h"

namespace fdvl {
namespace {

using Tensors = std::vector<Tensor>;

// `step` holds FdvlStep's five arrays, in its order.
FdvlStep describe_step(Call& call, const Tensors& step, int32_t tokens) {
  PD_CHECK(step.size() == 5, "a step is five tensors");
  const int32_t slots = extent(step[4], 2, 0, "block_tables");
  FdvlStep described{};
  described.slots = slots;
  described.tokens = tokens;
  described.max_blocks = extent(step[4], 2, 1, "block_tables");
  described.cu_seqlens_q = call.ints(step[0], {slots + 1}, "cu_seqlens_q");
  described.seq_lens_this_time = call.ints(step[1], {slots}, "seq_lens_this_time");
  described.seq_lens_encoder = call.ints(step[2], {slots}, "seq_lens_encoder");
  described.seq_lens_decoder = call.ints(step[3], {slots}, "seq_lens_decoder");
  described.block_tables = call.ints(step[4], {slots, described.max_blocks}, "block_tables");
  return described;
}

// Returns the data of a KV cache, which must have the type, the blocks and the width of `like`.
void* cache_pointer(Call& call, const Tensor& cache, const Tensor& like, int32_t kv_heads) {
  const Shape shape = {extent(like, 4, 0, "cache"), kv_heads, FDVL_BLOCK_SIZE, extent(like, 4, 3, "cache")};
  return call.pointer(cache, like.dtype(), shape, "cache");
}

Tensors embed(const Tensor& table, const Tensor& ids) {
  Call call(table);
  FdvlEmbed args{};
  args.rows = extent(ids, 1, 0, "ids");
  args.width = extent(table, 2, 1, "table");
  args.table_dtype = float_type(table);
  args.dtype = call.on_cpu() ? FDVL_FLOAT32 : args.table_dtype;
  args.ids = call.ints(ids, {args.rows}, "ids");
  args.table = call.activations(table, table.shape(), "table");
  args.out = call.output({args.rows, args.width}, call.on_cpu() ? DataType::FLOAT32 : table.dtype());
  return call.launch(args, FDVL_KERNEL(embed));
}

// Describes a matrix's LoRA adapters. `given` holds FdvlLowRank's four arrays in its order, or nothing.
// `second` and `third` are the columns at which the matrix's second and third fused layers begin.
FdvlLowRank describe_low_rank(Call& call, const Tensors& given, const FdvlMatrix& matrix, int32_t rows,
                              int second, int third) {
  if (given.empty()) return {};
  PD_CHECK(given.size() == 4, "low-rank updates are four tensors");
  const Tensor& adapters = given[0];
  const Tensor& ranks = given[1];
  const Tensor& down = given[2];
  const Tensor& up = given[3];

  const int32_t columns = matrix.out << matrix.gated;
  int32_t parts = 1;
  if (second < columns) ++parts;
  if (third < columns) ++parts;
  const int32_t count = extent(ranks, 1, 0, "ranks");
  const int32_t rank = extent(up, 4, 2, "up");
  const bool in_order = 0 < second && second <= third && third <= columns;
  const bool fits_gate = !matrix.gated || (parts == 2 && second == matrix.out);
  PD_CHECK(in_order && fits_gate, "the parts do not fit the matrix");
  PD_CHECK(rank > 0 && rank % FDVL_RANK_STEP == 0, "the rank must be whole strips");

  const Shape down_shape = {count, matrix.groups, parts, rank / FDVL_RANK_STEP, matrix.in, FDVL_RANK_STEP};
  const Shape up_shape = {count, matrix.groups, rank, round_up(columns, FDVL_RANK_STEP)};
  FdvlLowRank factors{};
  factors.one_adapter = extent(adapters, 1, 0, "adapters") == 1;
  factors.adapters = call.ints(adapters, {factors.one_adapter ? 1 : rows}, "adapters");
  factors.ranks = call.ints(ranks, {count}, "ranks");
  factors.down = call.pointer(down, down.dtype(), down_shape, "down");
  factors.up = call.pointer(up, down.dtype(), up_shape, "up");
  factors.dtype = float_type(down);
  factors.parts = parts;
  factors.rank = rank;
  factors.second_part = second;
  factors.third_part = third;
  return factors;
}

// Runs a linear layer with LoRA adapters. `layout` is an FdvlLayout and `activation` an FdvlActivation.
// `bits` is 4 or 8 for quantized weights, and otherwise 0.
Tensors adapted_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& residual, const Tensors& low_rank, int in, int out, bool gated,
                       int layout, int bits, int activation, bool float_out, int second_part,
                       int third_part) {
  Call call(x);
  FdvlLinear args{};
  args.weight = call.matrix(weight, in, out, gated, layout, bits, "weight");
  const int64_t groups = args.weight.groups;
  args.rows = extent(x, 2, 0, "x");
  args.dtype = float_type(x);
  args.activation = static_cast<FdvlActivation>(activation);
  args.float_out = float_out;
  args.x = call.activations(x, {args.rows, groups * in}, "x");
  args.bias = call.floats(bias, {gated ? 2 * out : out}, "bias");
  args.residual = call.activations(residual, {args.rows, groups * out}, "residual");
  args.out = call.output({args.rows, groups * out}, float_out ? DataType::FLOAT32 : x.dtype());
  args.low_rank = describe_low_rank(call, low_rank, args.weight, args.rows, second_part, third_part);
  return call.launch(args, FDVL_KERNEL(linear));
}

Tensors linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
               const OptionalTensor& residual, int in, int out, bool gated, int layout, int bits,
               int activation, bool float_out) {
  return adapted_linear(x, weight, bias, residual, {}, in, out, gated, layout, bits, activation, float_out, 0,
                        0);
}

Tensors columns(const Tensor& head, const Tensor& ids, int in, int out, int layout) {
  Call call(head);
  FdvlColumns args{};
  args.rows = extent(ids, 1, 0, "ids");
  args.ids = call.ints(ids, {args.rows}, "ids");
  args.matrix = call.matrix(head, in, out, /*gated=*/false, layout, /*bits=*/0, "head");
  args.out = static_cast<float*>(call.output({args.rows, in}, DataType::FLOAT32));
  return call.launch(args, {FDVL_KERNEL_ON(cpu, columns), {}});
}

Tensors add_norm(const Tensor& x, const OptionalTensor& residual, const Tensor& weight,
                 const OptionalTensor& bias, float epsilon) {
  Call call(x);
  FdvlNorm args{};
  args.rows = extent(x, 2, 0, "x");
  args.width = extent(x, 2, 1, "x");
  args.dtype = float_type(x);
  args.epsilon = epsilon;
  args.x = call.activations(x, x.shape(), "x");
  args.residual = call.activations(residual, x.shape(), "residual");
  args.weight = call.floats(weight, {args.width}, "weight");
  args.bias = call.floats(bias, {args.width}, "bias");
  args.out = call.output(x.shape());
  args.sum = call.output(residual ? x.shape() : Shape{1});  // An op always has all its outputs.
  return call.launch(args, FDVL_KERNEL(norm));
}

// Fills the arguments that the towers' three kinds of attention share.
FdvlVarlenAttention tower_attention(Call& call, const Tensor& qkv, const Tensor& cu_seqlens, int heads,
                                    float scale) {
  PD_CHECK(heads > 0, "heads must be positive");
  FdvlVarlenAttention args{};
  args.tokens = extent(qkv, 2, 0, "qkv");
  args.sequences = extent(cu_seqlens, 1, 0, "cu_seqlens") - 1;
  args.heads = heads;
  args.head_dim = extent(qkv, 2, 1, "qkv") / (3 * heads);
  args.dtype = float_type(qkv);
  args.scale = scale;
  args.qkv = call.activations(qkv, {args.tokens, 3 * heads * args.head_dim}, "qkv");
  args.cu_seqlens = call.ints(cu_seqlens, cu_seqlens.shape(), "cu_seqlens");
  args.out = call.output({args.tokens, heads * args.head_dim});
  return args;
}

Tensors varlen_attention(const Tensor& qkv, const Tensor& cu_seqlens, int heads, float scale) {
  Call call(qkv);
  return call.launch(tower_attention(call, qkv, cu_seqlens, heads, scale), FDVL_KERNEL(varlen_attention));
}

Tensors prefix_attention(const Tensor& qkv, const Tensor& cu_seqlens, int heads, float scale, int prefix) {
  PD_CHECK(prefix > 0, "prefix must be positive");
  Call call(qkv);
  FdvlVarlenAttention args = tower_attention(call, qkv, cu_seqlens, heads, scale);
  args.prefix = prefix;
  return call.launch(args, FDVL_KERNEL(varlen_attention));
}

Tensors window_attention(const Tensor& qkv, const Tensor& cu_seqlens, const Tensor& row_table,
                         const Tensor& column_table, int heads, float scale) {
  Call call(qkv);
  FdvlVarlenAttention args = tower_attention(call, qkv, cu_seqlens, heads, scale);
  args.window = (extent(row_table, 2, 0, "row_table") + 1) / 2;
  PD_CHECK(args.tokens == int64_t{args.sequences} * args.window * args.window,
           "each sequence must fill a window");
  args.row_table = call.floats(row_table, {2 * args.window - 1, args.head_dim}, "row_table");
  args.column_table = call.floats(column_table, {2 * args.window - 1, args.head_dim}, "column_table");
  return call.launch(args, FDVL_KERNEL(varlen_attention));
}

Tensors shared_key_attention(const Tensor& query, const Tensor& keys_values, const Tensor& shared_keys,
                             const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, int heads, int value_dim,
                             float scale, bool causal) {
  PD_CHECK(heads > 0 && value_dim > 0, "heads and value_dim must be positive");
  Call call(query);
  FdvlSharedKeyAttention args{};
  const int32_t keys = extent(keys_values, 2, 0, "keys_values");
  args.tokens = extent(query, 2, 0, "query");
  args.sequences = extent(cu_seqlens_q, 1, 0, "cu_seqlens_q") - 1;
  args.heads = heads;
  args.value_dim = value_dim;
  args.scale = scale;
  args.causal = causal;
  args.own_dim = extent(keys_values, 2, 1, "keys_values") / heads - value_dim;
  args.shared_dim = extent(query, 2, 1, "query") / heads - args.own_dim;
  args.shared_width = extent(shared_keys, 2, 1, "shared_keys");
  PD_CHECK(args.own_dim > 0 && 0 < args.shared_dim && args.shared_dim <= args.shared_width,
           "the keys' two parts do not fit the query");
  args.dtype = float_type(query);
  args.query = call.activations(query, {args.tokens, heads * (args.own_dim + args.shared_dim)}, "query");
  args.keys_values = call.activations(keys_values, {keys, heads * (args.own_dim + value_dim)}, "keys_values");
  args.shared_keys = call.activations(shared_keys, {keys, args.shared_width}, "shared_keys");
  args.cu_seqlens_q = call.ints(cu_seqlens_q, cu_seqlens_q.shape(), "cu_seqlens_q");
  args.cu_seqlens_k = call.ints(cu_seqlens_k, cu_seqlens_q.shape(), "cu_seqlens_k");
  args.out = call.output({args.tokens, heads * value_dim});
  return call.launch(args, {{}, FDVL_GPU_KERNEL(shared_key_attention)});
}

void rotate_qk(Tensor& qkv, const Tensor& cos_sin) {
  Call call(qkv);
  FdvlRotateQk args{};
  args.tokens = extent(qkv, 2, 0, "qkv");
  args.head_dim = extent(cos_sin, 2, 1, "cos_sin");
  PD_CHECK(args.head_dim > 0 && args.head_dim % 2 == 0, "the head size must be even");
  args.heads = extent(qkv, 2, 1, "qkv") / (3 * args.head_dim);
  args.dtype = float_type(qkv);
  args.qkv = call.pointer(qkv, qkv.dtype(), {args.tokens, 3 * args.heads * args.head_dim}, "qkv");
  args.cos_sin = call.floats(cos_sin, {args.tokens, args.head_dim}, "cos_sin");
  call.launch(args, FDVL_KERNEL(rotate_qk));
}

// Fills the fields that FdvlRopeCache and FdvlPagedAttention share. Beside its queries, `x` has `extra` heads
// for each key head: 2 if it holds keys and values too, and otherwise 0.
template <class Args>
Args describe_heads(Call& call, const Tensor& x, int extra, const Tensor& keys, const Tensor& values,
                    const Tensors& step) {
  Args args{};
  args.kv_heads = extent(keys, 4, 1, "cache");
  args.head_dim = extent(keys, 4, 3, "cache");
  PD_CHECK(keys.numel() > 0 && args.head_dim % 2 == 0, "the cache is empty or its head size is odd");
  args.heads = extent(x, 2, 1, "the input") / args.head_dim - extra * args.kv_heads;
  PD_CHECK(args.heads > 0 && args.heads % args.kv_heads == 0, "query heads must be a multiple of key heads");
  args.dtype = float_type(x);
  args.cache_dtype = float_type(keys);
  args.key_cache = cache_pointer(call, keys, keys, args.kv_heads);
  args.value_cache = cache_pointer(call, values, keys, args.kv_heads);
  args.step = describe_step(call, step, extent(x, 2, 0, "the input"));
  return args;
}

Tensors rope_cache(const Tensor& qkv, const Tensor& cos_sin, Tensor& keys, Tensor& values,
                   const Tensors& step) {
  Call call(qkv);
  auto args = describe_heads<FdvlRopeCache>(call, qkv, 2, keys, values, step);
  const int64_t tokens = args.step.tokens;
  args.qkv = call.activations(qkv, {tokens, (args.heads + 2 * args.kv_heads) * args.head_dim}, "qkv");
  args.cos_sin = call.floats(cos_sin, {tokens, args.head_dim}, "cos_sin");
  args.query = call.output({tokens, args.heads * args.head_dim});
  return call.launch(args, FDVL_KERNEL(rope_cache));
}

Tensors paged_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensors& step,
                        float scale) {
  Call call(query);
  auto args = describe_heads<FdvlPagedAttention>(call, query, 0, keys, values, step);
  args.scale = scale;
  args.query = call.activations(query, {args.step.tokens, args.heads * args.head_dim}, "query");
  args.out = call.output(query.shape());
  return call.launch(args, FDVL_KERNEL(paged_attention));
}

// Fills the fields that FdvlMlaRopeCache and FdvlMlaAttention share.
template <class Args>
Args describe_latent(Call& call, const Tensor& x, int rank, const Tensor& cache, const Tensors& step) {
  Args args{};
  args.rank = rank;
  args.rope_dim = extent(cache, 4, 3, "cache") - rank;
  PD_CHECK(rank > 0 && args.rope_dim >= 0 && args.rope_dim % 2 == 0,
           "the cache's width does not fit the rank");
  args.dtype = float_type(x);
  args.cache_dtype = float_type(cache);
  args.cache = cache_pointer(call, cache, cache, 1);
  args.step = describe_step(call, step, extent(x, 2, 0, "the input"));
  return args;
}

Tensors mla_rope_cache(const Tensor& projected, const OptionalTensor& absorbed, const Tensor& latent,
                       const Tensor& norm_weight, const Tensor& cos_sin, Tensor& cache, const Tensors& step,
                       int heads, float epsilon) {
  PD_CHECK(heads > 0, "heads must be positive");
  Call call(projected);
  const int32_t rank = extent(norm_weight, 1, 0, "norm_weight");
  auto args = describe_latent<FdvlMlaRopeCache>(call, projected, rank, cache, step);
  const int64_t tokens = args.step.tokens;
  const int64_t width = args.rank + args.rope_dim;
  args.heads = heads;
  args.nope_dim = std::max(0, extent(projected, 2, 1, "projected") / args.heads - args.rope_dim);
  args.epsilon = epsilon;
  args.projected =
      call.activations(projected, {tokens, args.heads * (args.nope_dim + args.rope_dim)}, "projected");
  args.absorbed = call.activations(absorbed, {tokens, args.heads * args.rank}, "absorbed");
  args.latent = call.activations(latent, {tokens, width}, "latent");
  args.norm_weight = call.floats(norm_weight, {args.rank}, "norm_weight");
  args.cos_sin = call.floats(cos_sin, {tokens, args.rope_dim}, "cos_sin");
  args.query = call.output(absorbed ? Shape{tokens, args.heads * width} : projected.shape());
  return call.launch(args, FDVL_KERNEL(mla_rope_cache));
}

Tensors mla_attention(const Tensor& query, const Tensor& cache, const Tensors& step, int rank, float scale) {
  Call call(query);
  auto args = describe_latent<FdvlMlaAttention>(call, query, rank, cache, step);
  args.heads = std::max(1, extent(query, 2, 1, "query") / (rank + args.rope_dim));
  args.scale = scale;
  args.query = call.activations(query, {args.step.tokens, args.heads * (rank + args.rope_dim)}, "query");
  args.out = call.output({args.step.tokens, args.heads * rank});
  return call.launch(args, FDVL_KERNEL(mla_attention));
}

Tensors moe_route(const Tensor& logits, const OptionalTensor& bias, int top_k, int groups, int top_groups,
                  bool sigmoid, bool normalize, float scale) {
  Call call(logits);
  const int32_t tokens = extent(logits, 2, 0, "logits");
  const int32_t experts = extent(logits, 2, 1, "logits");
  PD_CHECK(0 < top_k && top_k <= experts, "top_k must be between 1 and the number of experts");
  PD_CHECK(0 < top_groups && top_groups <= groups && experts % groups == 0,
           "the groups do not fit the experts");
  FdvlMoeRoute args{};
  args.logits = call.floats(logits, logits.shape(), "logits");
  args.bias = call.floats(bias, {experts}, "bias");
  args.ids = static_cast<int32_t*>(call.output({tokens, top_k}, DataType::INT32));
  args.weights = static_cast<float*>(call.output({tokens, top_k}));
  args.tokens = tokens;
  args.experts = experts;
  args.top_k = top_k;
  args.groups = groups;
  args.top_groups = top_groups;
  args.sigmoid = sigmoid;
  args.normalize = normalize;
  args.scale = scale;
  return call.launch(args, FDVL_KERNEL(moe_route));
}

// Runs the experts with LoRA adapters. `inner` is an expert's intermediate size.
Tensors adapted_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
                        const Tensor& down, const OptionalTensor& shared, const Tensors& gate_up_low_rank,
                        const Tensors& down_low_rank, int inner, int gate_up_layout, int down_layout,
                        int bits) {
  Call call(x);
  FdvlMoeExperts args{};
  const int32_t hidden = extent(x, 2, 1, "x");
  args.tokens = extent(x, 2, 0, "x");
  args.top_k = extent(ids, 2, 1, "ids");
  args.dtype = float_type(x);
  args.gate_up = call.matrix(gate_up, hidden, inner, /*gated=*/true, gate_up_layout, bits, "gate_up");
  args.down = call.matrix(down, inner, hidden, /*gated=*/false, down_layout, bits, "down");
  PD_CHECK(args.gate_up.groups == args.down.groups, "gate_up and down differ in their number of experts");
  args.x = call.activations(x, x.shape(), "x");
  args.ids = call.ints(ids, {args.tokens, args.top_k}, "ids");
  args.weights = call.floats(weights, ids.shape(), "weights");
  args.shared = call.activations(shared, x.shape(), "shared");
  args.out = call.output(x.shape());
  args.gate_up_low_rank =
      describe_low_rank(call, gate_up_low_rank, args.gate_up, args.tokens, inner, 2 * inner);
  args.down_low_rank = describe_low_rank(call, down_low_rank, args.down, args.tokens, hidden, hidden);
  return call.launch(args, FDVL_KERNEL(moe_experts));
}

Tensors moe_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
                    const Tensor& down, const OptionalTensor& shared, int inner, int gate_up_layout,
                    int down_layout, int bits) {
  return adapted_experts(x, ids, weights, gate_up, down, shared, {}, {}, inner, gate_up_layout, down_layout,
                         bits);
}

Tensors sample(const Tensor& logits, const Tensor& settings, const Tensor& adjustments, const Tensor& masks,
               int top) {
  Call call(logits);
  const int32_t rows = extent(logits, 2, 0, "logits");
  const int32_t vocabulary = extent(logits, 2, 1, "logits");
  PD_CHECK(0 <= top && top <= vocabulary, "top must be between 0 and the size of the vocabulary");

  // The structs come as rows of int32, and the masks as a bit for each token.
  constexpr int kSettingWords = sizeof(FdvlSampleRow) / sizeof(int32_t);
  constexpr int kAdjustmentWords = sizeof(FdvlAdjustment) / sizeof(int32_t);
  constexpr int kTokensPerMaskWord = 32;
  const Shape adjustments_shape = {extent(adjustments, 2, 0, "adjustments"), kAdjustmentWords};
  FdvlSample args{};
  args.logits = call.floats(logits, logits.shape(), "logits");
  args.settings =
      reinterpret_cast<const FdvlSampleRow*>(call.ints(settings, {rows, kSettingWords}, "settings"));
  args.adjustments =
      reinterpret_cast<const FdvlAdjustment*>(call.ints(adjustments, adjustments_shape, "adjustments"));
  args.masks = call.ints(masks, {rows, divide_up(vocabulary, kTokensPerMaskWord)}, "masks");
  args.ids = static_cast<int32_t*>(call.output({rows, 1 + top}, DataType::INT32));
  args.logprobs = static_cast<float*>(call.output({rows, 1 + top}));
  args.rows = rows;
  args.vocabulary = vocabulary;
  args.top = top;
  return call.launch(args, FDVL_KERNEL(sample));
}

}  // namespace
}  // namespace fdvl

using paddle::Optional;
using paddle::Vec;

PD_BUILD_OP(fdvl_embed).Inputs({"table", "ids"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(fdvl::embed));

PD_BUILD_OP(fdvl_linear)
    .Inputs({"x", "weight", Optional("bias"), Optional("residual")})
    .Attrs({"in_features: int", "out_features: int", "gated: bool", "layout: int", "bits: int",
            "activation: int", "float_out: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::linear));

PD_BUILD_OP(fdvl_adapted_linear)
    .Inputs({"x", "weight", Optional("bias"), Optional("residual"), Vec("low_rank")})
    .Attrs({"in_features: int", "out_features: int", "gated: bool", "layout: int", "bits: int",
            "activation: int", "float_out: bool", "second_part: int", "third_part: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::adapted_linear));

PD_BUILD_OP(fdvl_columns)
    .Inputs({"head", "ids"})
    .Attrs({"in_features: int", "out_features: int", "layout: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::columns));

PD_BUILD_OP(fdvl_add_norm)
    .Inputs({"x", Optional("residual"), "weight", Optional("bias")})
    .Attrs({"epsilon: float"})
    .Outputs({"out", "sum"})
    .SetKernelFn(PD_KERNEL(fdvl::add_norm));

PD_BUILD_OP(fdvl_varlen_attention)
    .Inputs({"qkv", "cu_seqlens"})
    .Attrs({"heads: int", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::varlen_attention));

PD_BUILD_OP(fdvl_prefix_attention)
    .Inputs({"qkv", "cu_seqlens"})
    .Attrs({"heads: int", "scale: float", "prefix: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::prefix_attention));

PD_BUILD_OP(fdvl_window_attention)
    .Inputs({"qkv", "cu_seqlens", "row_table", "column_table"})
    .Attrs({"heads: int", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::window_attention));

PD_BUILD_OP(fdvl_shared_key_attention)
    .Inputs({"query", "keys_values", "shared_keys", "cu_seqlens_q", "cu_seqlens_k"})
    .Attrs({"heads: int", "value_dim: int", "scale: float", "causal: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::shared_key_attention));

PD_BUILD_OP(fdvl_rotate_qk)
    .Inputs({"qkv", "cos_sin"})
    .Outputs({"out"})
    .SetInplaceMap({{"qkv", "out"}})
    .SetKernelFn(PD_KERNEL(fdvl::rotate_qk));

PD_BUILD_OP(fdvl_rope_cache)
    .Inputs({"qkv", "cos_sin", "keys", "values", Vec("step")})
    .Outputs({"query", "keys_out", "values_out"})
    .SetInplaceMap({{"keys", "keys_out"}, {"values", "values_out"}})
    .SetKernelFn(PD_KERNEL(fdvl::rope_cache));

PD_BUILD_OP(fdvl_paged_attention)
    .Inputs({"query", "keys", "values", Vec("step")})
    .Attrs({"scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::paged_attention));

PD_BUILD_OP(fdvl_mla_rope_cache)
    .Inputs({"projected", Optional("absorbed"), "latent", "norm_weight", "cos_sin", "cache", Vec("step")})
    .Attrs({"heads: int", "epsilon: float"})
    .Outputs({"query", "cache_out"})
    .SetInplaceMap({{"cache", "cache_out"}})
    .SetKernelFn(PD_KERNEL(fdvl::mla_rope_cache));

PD_BUILD_OP(fdvl_mla_attention)
    .Inputs({"query", "cache", Vec("step")})
    .Attrs({"rank: int", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::mla_attention));

PD_BUILD_OP(fdvl_moe_route)
    .Inputs({"logits", Optional("bias")})
    .Attrs({"top_k: int", "groups: int", "top_groups: int", "sigmoid: bool", "normalize: bool",
            "scale: float"})
    .Outputs({"ids", "weights"})
    .SetKernelFn(PD_KERNEL(fdvl::moe_route));

PD_BUILD_OP(fdvl_moe_experts)
    .Inputs({"x", "ids", "weights", "gate_up", "down", Optional("shared")})
    .Attrs({"inner: int", "gate_up_layout: int", "down_layout: int", "bits: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::moe_experts));

PD_BUILD_OP(fdvl_adapted_experts)
    .Inputs({"x", "ids", "weights", "gate_up", "down", Optional("shared"), Vec("gate_up_low_rank"),
             Vec("down_low_rank")})
    .Attrs({"inner: int", "gate_up_layout: int", "down_layout: int", "bits: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fdvl::adapted_experts));

PD_BUILD_OP(fdvl_sample)
    .Inputs({"logits", "settings", "adjustments", "masks"})
    .Attrs({"top: int"})
    .Outputs({"ids", "logprobs"})
    .SetKernelFn(PD_KERNEL(fdvl::sample));
