/* Writes the logits of llama.cpp's drafter, [time - 1, vocabulary] as raw float32, for a file of raw int32 token ids.
 *
 * Usage: dump_drafts KIND TARGET.gguf DRAFTER.gguf TOKENS.bin LOGITS.bin
 *   KIND is own (the two files are then the same), eagle3 or assistant. Each is fed as llama-server feeds it.
 *
 * It needs the llama.cpp of JAXREF_LLAMA_CPP_SOURCE, since conda-forge's has no EAGLE-3 yet. So its results for the
 * converted tests/data/drafters are stored there, as llama_cpp.npy. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gguf.h"
#include "llama.h"

enum { MAX_TOKENS = 256 };

static struct llama_context *opened(const char *path, struct llama_context *target, bool own_layers) {
    struct llama_model_params loading = llama_model_default_params();
    loading.load_mtp = own_layers;
    /* A file without a tokenizer must be told its vocabulary, which is the number of the embedding's rows. */
    struct ggml_context *tensors;
    struct gguf_context *file = gguf_init_from_file(path, (struct gguf_init_params){true, &tensors});
    struct ggml_tensor *embedding = ggml_get_tensor(tensors, "token_embd.weight");
    struct llama_model_kv_override stated[2] = {{.tag = LLAMA_KV_OVERRIDE_TYPE_INT, .val_i64 = embedding ? embedding->ne[1] : 0}};
    if (embedding) sprintf(stated->key, "%s.vocab_size", gguf_get_val_str(file, gguf_find_key(file, "general.architecture")));
    loading.kv_overrides = stated;
    struct llama_model *model = llama_model_load_from_file(path, loading);
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = MAX_TOKENS;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.ctx_other = target;
    params.ctx_type = target && own_layers ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    if (!context) exit(1);
    return context;
}

/* One row: a token, a vector, or both. The vector is either the row's input or the target's state. */
static void read_row(struct llama_context *context, llama_token token, llama_pos position, struct llama_embd vector,
                     bool is_state) {
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    bool encodes = token == LLAMA_TOKEN_NULL;
    int row = encodes ? llama_batch_ext_add_embd(batch, 0, vector) : llama_batch_ext_add_token(batch, 0, token);
    if (!encodes && vector.data) (is_state ? llama_batch_ext_set_embd_state : llama_batch_ext_set_embd_token)(batch, row, vector);
    llama_batch_ext_set_pos(batch, row, (llama_pos[]){position, position, position, 0});
    llama_batch_ext_set_output_logits(batch, row, true);
    if (llama_process(context, encodes ? LLAMA_PROCESS_TYPE_ENCODE : LLAMA_PROCESS_TYPE_DECODE, batch)) exit(2);
    llama_batch_ext_free(batch);
}

int main(int count, char **arguments) {
    if (count != 6) return 1;
    bool eagle = !strcmp(arguments[1], "eagle3"), own = !strcmp(arguments[1], "own");
    struct llama_context *target = opened(arguments[2], NULL, !eagle), *drafter = opened(arguments[3], target, !eagle);
    const struct llama_model *model = llama_get_model(target), *small = llama_get_model(drafter);
    size_t width = llama_model_n_embd(model), vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    size_t streams = eagle ? llama_model_target_layer_ids_n(small) : 1;
    const int32_t *layers = eagle ? llama_model_target_layer_ids(small) : NULL;
    for (size_t each = 0; eagle && each < streams; each++) llama_set_embeddings_layer_inp(target, layers[each], true);
    llama_set_embeddings_nextn(target, !eagle, true);
    llama_set_embeddings_nextn(drafter, true, true);

    llama_token tokens[MAX_TOKENS];
    int time = fread(tokens, sizeof *tokens, MAX_TOKENS, fopen(arguments[4], "rb"));
    FILE *out = fopen(arguments[5], "wb");
    float *state = calloc(streams * width + llama_model_n_embd(small), sizeof(float));
    if (own) read_row(drafter, tokens[0], 0, (struct llama_embd){state, 1, width}, true);
    for (int at = 0; at + 1 < time; at++) {
        read_row(target, tokens[at], at, (struct llama_embd){0}, false);
        for (size_t each = 0; each < streams; each++) {
            float *own_state = eagle ? llama_get_embeddings_layer_inp(target, layers[each]) : llama_get_embeddings_nextn_ith(target, 0);
            memcpy(state + each * width, own_state, width * sizeof(float));
        }
        struct llama_embd vector = {state, 1, streams * width};
        if (eagle) {
            read_row(drafter, LLAMA_TOKEN_NULL, at, vector, false);
            memcpy(state, llama_get_embeddings_nextn(drafter), (vector.n_embd = llama_model_n_embd(small)) * sizeof(float));
        }
        read_row(drafter, tokens[at + 1], at + !eagle, vector, !eagle);
        fwrite(llama_get_logits_ith(drafter, 0), sizeof(float), vocabulary, out);
    }
    return fclose(out);
}
