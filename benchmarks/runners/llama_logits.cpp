// llama_logits MODEL THREADS OUTPUT TOKEN...
// Writes llama.cpp's float32 logits at every position, which its server does not offer.

#include <llama.h>

#include <fstream>
#include <string>

int main(int argc, char** argv) {
    constexpr int first_token_argument = 4;
    const int tokens = argc - first_token_argument;
    if (tokens < 1) return 2;

    llama_backend_init();
    llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;

    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = tokens;
    options.n_threads = options.n_threads_batch = std::stoi(argv[2]);
    llama_context* context = llama_init_from_model(model, options);
    if (!context) return 1;

    llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int position = 0; position < tokens; ++position) {
        batch.token[position] = std::stoi(argv[first_token_argument + position]);
        batch.pos[position] = position;
        batch.n_seq_id[position] = 1;
        batch.seq_id[position][0] = 0;
        batch.logits[position] = true;
    }
    if (llama_decode(context, batch) != 0) return 1;

    const std::streamsize row_bytes = llama_vocab_n_tokens(llama_model_get_vocab(model)) * sizeof(float);
    std::ofstream output(argv[3], std::ios::binary);
    for (int position = 0; position < tokens; ++position) {
        output.write(reinterpret_cast<const char*>(llama_get_logits_ith(context, position)), row_bytes);
    }
    return output.flush() ? 0 : 1;
}
