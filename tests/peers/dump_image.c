/* Has llama.cpp read a text with one image in it, and writes three raw files into a folder: `tokens` as int32, with -1
 * for each of the image's; the image's `embeddings`, and the `logits` of the tokens after it, as float32.
 *
 * Usage: dump_image MODEL.gguf MMPROJ.gguf FOLDER WIDTH HEIGHT TEXT
 * FOLDER has the image as `pixels`, three bytes for each. TEXT has <__media__> where it goes. */
#include <stdio.h>
#include <stdlib.h>

#include "mtmd-helper.h"

enum { CONTEXT = 512 };

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "dump_image: cannot %s\n", what);
    exit(1);
}

static FILE *opened(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, mode);
    require(file, "open a file");
    return file;
}

int main(int argc, char **argv) {
    require(argc == 7, "read the arguments");
    size_t width = atoi(argv[4]), height = atoi(argv[5]);
    unsigned char *pixels = malloc(3 * width * height);
    require(fread(pixels, 3, width * height, opened(argv[3], "pixels", "rb")) == width * height, "read the pixels");

    llama_backend_init();
    static ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params of_model = llama_model_default_params();
    of_model.devices = no_devices;
    struct llama_model *model = llama_model_load_from_file(argv[1], of_model);
    require(model, "load the model");
    struct llama_context_params of_context = llama_context_default_params();
    of_context.n_ctx = of_context.n_batch = of_context.n_ubatch = CONTEXT;
    of_context.n_threads = of_context.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, of_context);
    struct mtmd_context_params of_tower = mtmd_context_params_default();
    of_tower.use_gpu = of_tower.warmup = false;
    of_tower.n_threads = 1;
    mtmd_context *tower = mtmd_init_from_file(argv[2], model, of_tower);
    require(context && tower, "load the tower");

    const mtmd_bitmap *image = mtmd_bitmap_init(width, height, pixels);
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    require(!mtmd_tokenize(tower, chunks, &(mtmd_input_text){argv[6], true, true}, &image, 1), "read the text");

    FILE *tokens = opened(argv[3], "tokens", "wb"), *embeddings = opened(argv[3], "embeddings", "wb");
    FILE *logits = opened(argv[3], "logits", "wb");
    llama_pos position = 0;
    for (size_t number = 0, last = mtmd_input_chunks_size(chunks) - 1; number <= last; number++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, number);
        size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        const llama_token *ids = mtmd_input_chunk_get_tokens_text(chunk, &(size_t){0});
        for (size_t i = 0; i < count; i++) fwrite(ids ? &ids[i] : &(llama_token){-1}, sizeof *ids, 1, tokens);
        if (number < last) {
            require(!mtmd_helper_eval_chunk_single(tower, context, chunk, position, 0, CONTEXT, false, &position), "run");
            if (!ids) fwrite(mtmd_get_output_embd(tower), sizeof(float), count * llama_model_n_embd_inp(model), embeddings);
            continue;
        }
        struct llama_batch batch = llama_batch_init(count, 0, 1);
        for (; (size_t)batch.n_tokens < count; batch.n_tokens++) {
            int i = batch.n_tokens;
            batch.token[i] = ids[i], batch.pos[i] = position + i;
            batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = 1;
        }
        require(!llama_decode(context, batch), "decode");
        for (size_t i = 0; i < count; i++)
            fwrite(llama_get_logits_ith(context, i), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), logits);
    }
    require(!(fclose(tokens) | fclose(embeddings) | fclose(logits)), "write");
    return 0;
}
