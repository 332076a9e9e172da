"""Parameters and FLOPs of a model, from its shape alone."""

from jaxgpt.config import ModelConfig


def layer_matrix_parameters(model: ModelConfig) -> int:
    attention = 2 * (model.num_attention_heads + model.num_query_groups) * model.kv_channels
    return model.hidden_size * (attention + (_mlp_inputs(model) + 1) * model.ffn_hidden_size)


def layer_parameters(model: ModelConfig) -> int:
    qkv = (model.num_attention_heads + 2 * model.num_query_groups) * model.kv_channels
    biases = qkv + _mlp_inputs(model) * model.ffn_hidden_size + 2 * model.hidden_size
    return layer_matrix_parameters(model) + model.bias * biases + 2 * _norm_parameters(model)


def end_parameters(model: ModelConfig) -> int:
    """The embeddings, the last norm and the head, with no vocabulary padding."""
    rows = model.vocab_size * (1 if model.tie_embeddings else 2)
    if model.position_embedding_type == "learned_absolute":
        rows += model.max_position_embeddings
    return rows * model.hidden_size + _norm_parameters(model)


def parameter_count(model: ModelConfig) -> int:
    return model.num_layers * layer_parameters(model) + end_parameters(model)


def attention_flops_per_token(model: ModelConfig) -> int:
    """One layer's scores and weighted values, forward and backward, over the whole sequence x sequence square."""
    return 12 * model.seq_length * model.num_attention_heads * model.kv_channels


def layer_flops_per_token(model: ModelConfig) -> int:
    return 6 * layer_matrix_parameters(model) + attention_flops_per_token(model)


def head_flops_per_token(model: ModelConfig) -> int:
    return 6 * model.hidden_size * model.vocab_size


def flops_per_token(model: ModelConfig) -> int:
    """Model FLOPs of a training step as Megatron's papers count them: no recomputation, no halving for causality."""
    return model.num_layers * layer_flops_per_token(model) + head_flops_per_token(model)


def _mlp_inputs(model: ModelConfig) -> int:
    return 2 if model.activation == "swiglu" else 1


def _norm_parameters(model: ModelConfig) -> int:
    return model.hidden_size * (1 + model.norm_bias)
