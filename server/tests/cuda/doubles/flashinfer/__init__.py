"""Stands in for FlashInfer on CPU tensors. Calls bind to the real package's signatures, and must keep to its rules.

`scripts/install dev` puts the real source, without its dependencies, where this reads it.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch

SOURCE = Path(sys.prefix, "flashinfer-source", "flashinfer")
HALVES = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@cache
def _methods(file, name):
    assert f"{name} as {name}" in (SOURCE / "__init__.py").read_text(), f"flashinfer does not export {name}"
    [found] = [node for node in ast.parse((SOURCE / file).read_text()).body if getattr(node, "name", "") == name]
    # The last definition of a name is the real one; those before it are overloads.
    return {node.name: node.args for node in found.body if isinstance(node, ast.FunctionDef)}


@cache
def _signature(file, name, method):
    """Without `*args` and `**kwargs`, behind which a misspelling could hide."""
    arguments, kind = _methods(file, name)[method], inspect.Parameter

    def default(node):
        return kind.empty if node is None else eval(ast.unparse(node), {"torch": torch})

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = [(*pair, kind.POSITIONAL_OR_KEYWORD) for pair in zip(arguments.args, defaults, strict=True)][1:]
    pairs += [(*pair, kind.KEYWORD_ONLY) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    return inspect.Signature([kind(argument.arg, how, default=default(node)) for argument, node, how in pairs])


class _Wrapper:
    file: str
    bases: tuple[type, ...] = ()  # in the real package, of those methods that it inherits or passes its arguments on to
    planned = None

    def _bind(self, method, args, kwargs, modelled):
        owner = self.bases[0] if self.bases and method != "__init__" else type(self)
        bound = _signature(owner.file, owner.__name__, method).bind(*args, **kwargs)
        assert bound.arguments.keys() <= set(modelled.split()), f"the double does not model all of {[*bound.arguments]}"
        bound.apply_defaults()
        return bound.arguments

    def _create(self, args, kwargs, more):
        given = self._bind("__init__", args, kwargs, f"float_workspace_buffer kv_layout {more}")
        workspace = given["float_workspace_buffer"]
        assert (workspace.dtype, given["kv_layout"]) == (torch.uint8, "NHD")
        assert len(workspace) >= 128 << 20
        assert not workspace[:4096].any(), "the workspace must be zeroed"
        self.backend = given.get("backend", "fa2")
        assert self.backend in ("fa2", "fa3"), "other back ends have other rules"
        return given

    def _plan(self, given, queries, starts, pages, last, size, causal):
        for indices in (queries, starts, pages, last):
            assert (indices.dtype, indices.dim()) == (torch.int32, 1)
        assert len(queries) == len(starts) == len(last) + 1
        assert queries[0] == starts[0] == 0
        assert starts[-1] == len(pages)
        assert (starts.diff() > 0).all()
        assert ((last >= 1) & (last <= given["page_size"])).all()
        assert size in (64, 128, 256)
        assert given["num_qo_heads"] % given["num_kv_heads"] == 0
        assert given["q_data_type"] in HALVES
        assert given["kv_data_type"] in (given["q_data_type"], *FP8 * (self.backend == "fa2"))
        lengths = (starts.diff() - 1) * given["page_size"] + last
        assert (queries.diff() <= lengths).all()
        self.planned = given | {"size": size, "causal": causal, "lengths": lengths.tolist()}
        self.queries, self.starts, self.pages = queries.tolist(), starts.tolist(), pages

    def _run(self, given, left=None, ranges=None, sinks=None):
        plan, q, out = self.planned, given["q"], given["out"]
        assert plan is not None, "run before plan"
        assert isinstance(given["paged_kv_cache"], tuple)
        for half in given["paged_kv_cache"]:
            assert half.shape[1:] == (plan["page_size"], plan["num_kv_heads"], plan["size"])
            assert (half.dtype, half.stride(-1)) == (plan["kv_data_type"], 1)
        for tensor in (q, out):
            assert tensor.shape == (self.queries[-1], plan["num_qo_heads"], plan["size"])
            assert (tensor.dtype, tensor.is_contiguous()) == (plan["q_data_type"], True)
        scale = (plan["sm_scale"] or plan["size"] ** -0.5) * (given["q_scale"] or 1)
        left, sharing = plan["window_left"] if left is None else left, plan["num_qo_heads"] // plan["num_kv_heads"]
        for tokens, pages, length in zip(pairwise(self.queries), pairwise(self.starts), plan["lengths"], strict=True):
            tokens, pages = slice(*tokens), self.pages[slice(*pages)]
            k, v = (
                half[pages].float().flatten(0, 1)[:length].repeat_interleave(sharing, 1)
                for half in given["paged_kv_cache"]
            )
            scores = torch.einsum("qhd,khd->hqk", q[tokens].float(), k) * scale
            if cap := plan["logits_soft_cap"]:
                scores = torch.tanh(scores / cap) * cap
            keys = torch.arange(length)
            behind = keys[-scores.shape[1] :, None] - keys
            visible = ((behind >= 0) | (not plan["causal"])) & ((behind <= left) | (left < 0))
            if ranges is not None:
                visible |= (keys >= ranges[tokens, :1]) & (keys <= ranges[tokens, 1:])
            scores = scores.masked_fill(~visible, -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            total = total if sinks is None else torch.logaddexp(total, sinks[:, None, None])
            out[tokens] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)
        return out

    def run(self, *args, **kwargs):
        return self._run(self._bind("run", args, kwargs, "q paged_kv_cache q_scale out"))


_SHAPES = "num_qo_heads num_kv_heads page_size sm_scale q_data_type kv_data_type"
_ROWS = "qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len head_dim_qk"
_BUFFERS = "paged_kv_indptr_buffer paged_kv_indices_buffer paged_kv_last_page_len_buffer"


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    file = "decode.py"

    def __init__(self, *args, **kwargs):
        given = self._create(args, kwargs, f"use_cuda_graph use_tensor_cores backend {_BUFFERS}")
        assert self.backend == "fa2"
        assert given["use_tensor_cores"], "plain decode takes only some sizes of query groups"
        self._fix(given)

    def _fix(self, given):
        self.buffers = [given[name] for name in _BUFFERS.split()] if given["use_cuda_graph"] else None
        assert all(buffer.dtype == torch.int32 for buffer in self.buffers or ())

    def reset_workspace_buffer(self, *args, **kwargs):
        given = self._bind("reset_workspace_buffer", args, kwargs, "float_workspace_buffer int_workspace_buffer")
        assert all(buffer.dtype == torch.uint8 for buffer in given.values())
        self.planned = None

    def plan(self, *args, **kwargs):
        # `plan` hands its keywords on to this.
        more = "indptr indices last_page_len head_dim window_left logits_soft_cap"
        given = self._bind("_plan_impl", args, kwargs, f"{_SHAPES} {more}")
        starts, pages, last = given["indptr"], given["indices"], given["last_page_len"]
        if self.buffers:
            assert (len(starts), len(last)) == (len(self.buffers[0]), len(self.buffers[2])), "a graph's size is fixed"
            assert len(pages) <= len(self.buffers[1])
            pages = self.buffers[1][: len(pages)].copy_(pages)
        self._plan(given, torch.arange(len(starts), dtype=torch.int32), starts, pages, last, given["head_dim"], False)


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    file = "prefill.py"

    def __init__(self, *args, **kwargs):
        self._create(args, kwargs, "backend")

    def plan(self, *args, **kwargs):
        given = self._bind("plan", args, kwargs, f"{_SHAPES} {_ROWS} causal window_left logits_soft_cap")
        self._plan(given, *(given[name] for name in _ROWS.split()), given["causal"])


class BatchPrefillWithCausalBidirectionalRangesWrapper(_Wrapper):
    file = "attention/_core.py"

    def __init__(self, *args, **kwargs):
        self.built = self._create(args, kwargs, "q_data_type kv_data_type head_dim_qk head_dim_vo")

    def plan(self, *args, **kwargs):
        given = self._bind("plan", args, kwargs, f"{_SHAPES} {_ROWS}")
        assert all(given[name] == self.built[name] for name in ("q_data_type", "kv_data_type", "head_dim_qk"))
        assert self.built["head_dim_vo"] == given["head_dim_qk"]
        self._plan(given, *(given[name] for name in _ROWS.split()), True)

    def run(self, *args, **kwargs):
        given = self._bind("run", args, kwargs, "q paged_kv_cache bidirectional_ranges causal_window_left q_scale out")
        ranges = given["bidirectional_ranges"]
        assert (ranges.dtype, ranges.shape, ranges.is_contiguous()) == (torch.int32, (len(given["q"]), 2), True)
        return self._run(given, given["causal_window_left"], ranges)


class _Sinks:
    """Its kernel is compiled when it is made, and takes the sinks and the scale as two more positional arguments."""

    file = "attention/_core.py"

    def _create_with_sinks(self, args, kwargs):
        self.built = self._create(args, kwargs, "backend q_data_type kv_data_type head_dim_qk head_dim_vo window_left")

    def run(self, q, cache, sinks, scale, **kwargs):
        plan, given = self.planned, self._bind("run", (q, cache), kwargs, "q paged_kv_cache out")
        assert all(plan[name] == self.built[name] for name in ("q_data_type", "kv_data_type", "window_left"))
        assert plan["size"] == self.built["head_dim_qk"] == self.built["head_dim_vo"]
        assert (sinks.dtype, sinks.shape, plan["logits_soft_cap"]) == (torch.float32, (q.shape[1],), None)
        return self._run(given | {"q_scale": scale / plan["sm_scale"]}, sinks=sinks)


class BatchAttentionWithAttentionSinkWrapper(_Sinks, BatchPrefillWithPagedKVCacheWrapper):
    bases = (BatchPrefillWithPagedKVCacheWrapper,)

    def __init__(self, *args, **kwargs):
        self._create_with_sinks(args, kwargs)


class BatchDecodeWithAttentionSinkWrapper(_Sinks, BatchDecodeWithPagedKVCacheWrapper):
    bases = (BatchDecodeWithPagedKVCacheWrapper,)

    def __init__(self, *args, **kwargs):
        passed_on = {name: kwargs.pop(name, None) for name in f"use_cuda_graph {_BUFFERS}".split()}
        self._create_with_sinks(args, kwargs)
        self._fix(passed_on)


mla = SimpleNamespace(MLAPlanMetadata=SimpleNamespace(csr=lambda *arrays: arrays))


class BatchMLAPagedAttentionWrapper(_Wrapper):
    file = "mla/_batch_mla/_wrapper.py"

    def __init__(self, *args, **kwargs):
        names = "qo_indptr kv_indptr kv_indices kv_len_arr"
        given = self._bind("__init__", args, kwargs, f"float_workspace_buffer use_cuda_graph backend {names}")
        assert given["backend"] in ("fa2", "fa3")
        self.buffers = [given[name] for name in names.split()] if given["use_cuda_graph"] else None

    def plan(self, **kwargs):
        shapes = "num_heads head_dim_ckv head_dim_kpe page_size q_data_type kv_data_type query_layout kv_cache_layout"
        self.planned = plan = self._bind("plan", (), kwargs, f"metadata causal sm_scale {shapes}")
        queries, starts, pages, lengths = plan["metadata"]
        assert all(array.dtype == torch.int32 for array in (*plan["metadata"], *(self.buffers or ())))
        assert plan["q_data_type"] == plan["kv_data_type"] in HALVES
        assert (plan["head_dim_ckv"] % 128, plan["head_dim_kpe"] % 64) == (0, 0)
        assert (plan["query_layout"], plan["kv_cache_layout"], plan["causal"]) == ("split", "split", False)
        assert queries.tolist() == list(range(len(lengths) + 1))
        assert starts.diff().tolist() == (-(-lengths // plan["page_size"])).tolist()
        if self.buffers:
            assert [len(self.buffers[n]) for n in (0, 1, 3)] == [len(queries), len(starts), len(lengths)]
            pages = self.buffers[2][: len(pages)].copy_(pages)
        self.rows = list(zip(pairwise(starts.tolist()), lengths.tolist(), strict=True))
        self.pages = pages

    def run(self, **kwargs):
        given, plan = self._bind("run", (), kwargs, "query kv_cache out"), self.planned
        widths = [plan["head_dim_ckv"], plan["head_dim_kpe"]]
        assert [part.shape for part in given["query"]] == [(len(self.rows), plan["num_heads"], n) for n in widths]
        assert [part.shape[1:] for part in given["kv_cache"]] == [(plan["page_size"], n) for n in widths]
        assert given["out"].shape == given["query"][0].shape
        for row, (pages, length) in enumerate(self.rows):
            keys = [part[self.pages[slice(*pages)]].float().flatten(0, 1)[:length] for part in given["kv_cache"]]
            scores = sum(query[row].float() @ key.T for query, key in zip(given["query"], keys, strict=True))
            given["out"][row] = (scores * plan["sm_scale"]).softmax(-1) @ keys[0]
