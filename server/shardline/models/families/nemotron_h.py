"""Nemotron-H and Nemotron 3. Each layer is only one of these: Mamba-2, attention without positions, an MLP, experts."""

from msgspec.structs import asdict
from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.experts import SHARED, Experts, RoutingSpec
from shardline.layers.latent_experts import LatentExperts
from shardline.layers.parameters import NormSpec
from shardline.layers.state_space import StateSpace
from shardline.models.families import llama
from shardline.models.families.common import activation, require_silu
from shardline.models.spec import ModelSpec

MAMBA_NAMES = {
    "in_proj": "ssm.in",
    "conv1d": "ssm.conv",
    "dt_bias": "ssm.dt_bias",
    "A_log": "ssm.a_log",
    "D": "ssm.skip",
    "norm": "ssm.norm",
    "out_proj": "ssm.out",
}
_MIXER_NAMES = {
    **MAMBA_NAMES,
    **{f"{name}_proj": f"attn.{name}" for name in "qkvo"},
    **{f"{name}_proj": f"mlp.{name}" for name in ("up", "down")},
    **{f"experts.*.{name}_proj": f"mlp.experts.*.{name}" for name in ("up", "down")},
    **{f"shared_experts.{name}_proj": f"{SHARED}.{name}" for name in ("up", "down")},
    "gate": "mlp.router",
    "gate.e_score_correction_bias": "mlp.correction_bias",
    "fc1_latent_proj": "mlp.to_latent",
    "fc2_latent_proj": "mlp.from_latent",
}
NAMES = TensorNames(
    outer={"embeddings": "embed", "norm_f": "norm", "lm_head": "head"},
    block={"norm": "only_norm"} | {f"mixer.{stored}": ours for stored, ours in _MIXER_NAMES.items()},
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    norms = Norms(NormSpec(config.layer_norm_epsilon))

    def layer(layer_type: str) -> LayerSpec:
        if layer_type == "linear_attention":
            return LayerSpec(_mamba(config, norms.spec), None, norms)
        if layer_type == "full_attention":
            return LayerSpec(llama.attention(config, rope=None), None, norms)
        return LayerSpec(
            None, _experts(config) if layer_type == "moe" else _mlp(config, config.intermediate_size), norms
        )

    return llama.model(config, map(layer, config.layers_block_type), tied_head=False)


def _mamba(config: PreTrainedConfig, norm: NormSpec) -> StateSpace:
    require_silu(config.mamba_hidden_act)
    return StateSpace(
        heads=config.mamba_num_heads,
        head_size=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        norm=norm,
        step_limits=tuple(config.time_step_limit),
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
    )


def _mlp(config: PreTrainedConfig, size: int, name: str = "mlp") -> Dense:
    return Dense(size=size, activation=activation(config.mlp_hidden_act), gated=False, bias=config.mlp_bias, name=name)


def _experts(config: PreTrainedConfig) -> Experts:
    experts = Experts(
        count=config.n_routed_experts,
        size=config.moe_intermediate_size,
        routing=RoutingSpec(
            config.num_experts_per_tok,
            "sigmoid",
            groups=config.n_group,
            top_groups=config.topk_group,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        ),
        activation=activation(config.mlp_hidden_act),
        gated=False,
        correction_bias=True,
        shared=_mlp(config, config.moe_shared_expert_intermediate_size, SHARED),
    )
    if config.moe_latent_size is None:
        return experts
    return LatentExperts(**asdict(experts), latent_size=config.moe_latent_size, latent_bias=config.mlp_bias)
