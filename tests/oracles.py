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


def random_codes(name, shape, is_nvfp4):
    """Experts as Inkling stores them. Every code occurs, with the subnormal ones, but not E4M3's NaN."""
    experts, outputs, inputs = shape
    if not is_nvfp4:
        codes = torch.randint(127, shape) + 128 * torch.randint(2, shape)
        powers = torch.randint(115, 118, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return {name: codes.to(torch.uint8).view(torch.float8_e4m3fn), f"{name}_scale": powers}
    return {
        name: torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8),
        f"{name}_scale": torch.randint(127, (experts, outputs, inputs // 16), dtype=torch.uint8).view(
            torch.float8_e4m3fn
        ),
        f"{name}_amax": 0.1 + 0.2 * torch.rand(experts),
        f"{name}_outer_scale_denominator": torch.tensor([1536.0]),
    }
