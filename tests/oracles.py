"""Small random models in transformers, which is the oracle for the families that it has."""

import torch
import transformers

SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
DORY = {"num_hidden_layers": 5, "n_input_layers": 1, "n_output_layers": 1, "sliding_window": 6}


def random_oracle(family, seed=0, **changes):
    """Every parameter is shaken, since gains that start equal would hide a mix-up."""
    torch.manual_seed(seed)
    settings = SHAPE | (DORY if family == "dory" else {}) | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if family == "dory" and parameter.ndim == 1 and not name.endswith("bias"):
            parameter *= (4 if "lambda" in name or "logit_scale" in name else 1) + 0.3 * torch.randn_like(parameter)
            parameter[::5] *= -1
        else:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def greedy(model, prompt, count, **inputs):
    """(tokens, the log-probabilities that each was picked from), through transformers' own cache."""
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options, **inputs)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)
