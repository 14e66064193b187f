/* Writes llama.cpp's logits at every position, as raw float32, for a file of raw int32 token ids.
 *
 * Usage: dump_logits MODEL.gguf TOKENS.bin LOGITS.bin MODE
 *   default:  llama.cpp's own settings (float16 KV cache, flash attention as it chooses), in one batch
 *   stepwise: the same, one token at a time, as when it generates
 *   f32:      float32 KV cache and no flash attention, in one batch
 *   f32-gelu: as f32, with GELU from its formula instead of ggml's float16 table
 *   f32-ub16: as f32, in batches of 16: `-ub 16 -fa off -ctk f32 -ctv f32`. Batches of 32 or more may go to BLAS,
 *             which does not round activations, so this mode is the one that isolates activation rounding. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "llama.h"

enum { MAX_TOKENS = 2048, SHORTEST_CONTEXT = 512 };

struct mode {
    const char *name;
    int batch; /* 0 takes every token at once */
    bool float32_attention;
    bool exact_gelu;
};

static const struct mode MODES[] = {
    {"default", 0, false, false}, {"stepwise", 1, false, false}, {"f32", 0, true, false},
    {"f32-gelu", 0, true, true},  {"f32-ub16", 16, true, false},
};

static const struct mode *find_mode(const char *name) {
    for (size_t i = 0; i < sizeof MODES / sizeof *MODES; i++)
        if (strcmp(MODES[i].name, name) == 0) return &MODES[i];
    return NULL;
}

static int fail(const char *what) {
    fprintf(stderr, "dump_logits: %s\n", what);
    return 1;
}

static bool recompute_gelu(struct ggml_tensor *tensor, bool ask, void *unused) {
    (void)unused;
    if (ask) return tensor->op == GGML_OP_GLU && ggml_get_glu_op(tensor) == GGML_GLU_OP_GEGLU;
    const float *gate = tensor->src[0]->data, *up = tensor->src[1]->data;
    float *out = tensor->data;
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) {
        double x = gate[i];
        out[i] = 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) * up[i];
    }
    return true;
}

static struct llama_model *load_on_cpu(const char *path) {
    static ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params params = llama_model_default_params();
    params.devices = no_devices;
    params.n_gpu_layers = 0;
    return llama_model_load_from_file(path, params);
}

static struct llama_context *make_context(struct llama_model *model, const struct mode *mode, int count) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = count > SHORTEST_CONTEXT ? count : SHORTEST_CONTEXT;
    params.n_ubatch = mode->batch ? (uint32_t)mode->batch : params.n_batch;
    params.n_threads = params.n_threads_batch = 1;
    if (mode->float32_attention) {
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    if (mode->exact_gelu) params.cb_eval = recompute_gelu;
    return llama_init_from_model(model, params);
}

int main(int argc, char **argv) {
    const struct mode *mode = argc == 5 ? find_mode(argv[4]) : NULL;
    if (!mode) return fail("usage: MODEL.gguf TOKENS.bin LOGITS.bin default|stepwise|f32|f32-gelu|f32-ub16");

    /* The spare entry tells a full file from one that is too long. */
    llama_token tokens[MAX_TOKENS + 1];
    FILE *in = fopen(argv[2], "rb");
    if (!in) return fail("cannot read the tokens");
    int count = (int)fread(tokens, sizeof *tokens, MAX_TOKENS + 1, in);
    fclose(in);
    if (count < 1 || count > MAX_TOKENS) return fail("give from 1 to 2048 tokens");

    llama_backend_init();
    struct llama_model *model = load_on_cpu(argv[1]);
    if (!model) return fail("cannot load the model");
    struct llama_context *context = make_context(model, mode, count);
    if (!context) return fail("cannot make a context");

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    if (llama_decode(context, batch)) return fail("decoding failed");

    FILE *out = fopen(argv[3], "wb");
    if (!out) return fail("cannot write the logits");
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++)
        if (fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, out) != vocabulary)
            return fail("cannot write the logits");
    if (fclose(out)) return fail("cannot write the logits");

    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
