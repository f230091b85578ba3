"""What the authors' releases call each of our tensors. No other file knows their names.

Each table replaces parts of a dotted key, in order. A released name is never itself a pattern of a later row.
"""

from collections.abc import Iterable
from dataclasses import dataclass

Renames = Iterable[tuple[str, str]]


def _numbered(ours: str, theirs: Iterable[str]) -> Renames:
    return [(f"{ours}.{index}", name) for index, name in enumerate(theirs)]


def _under(ours: str, theirs: str, **children: str) -> Renames:
    """Rename the children of a module, then the module."""
    return [*((f"{ours}.{old}", f"{ours}.{new}") for old, new in children.items()), (ours, theirs)]


def _atrous(ours: str, theirs: str) -> Renames:
    return [
        *_numbered(f"{ours}.atrous.branches", (f"{theirs}.branch{i}" for i in range(1, 6))),
        (f"{ours}.atrous.first", f"{theirs}.branch0"),
        *_numbered(f"{ours}.atrous.mean", (f"{theirs}.branch_main.{i}" for i in (1, 2))),
        *_numbered(f"{ours}.atrous.peak", (f"{theirs}.branch_main_mp.{i}" for i in (1, 2))),
    ]


_GATES = [("taps", "CA.conv"), ("spatial.score", "SA.sa"), ("gate.score", "SA.sa")]

_UDCNET = [
    *_numbered("backbone.stem", ("shared_encoder.conv1", "shared_encoder.bn1")),
    ("backbone.stem", "shared_encoder.patch_embed1"),
    *((f"stages.{i}.downsample", f"patch_embed{i + 1}") for i in range(4)),
    *((f"stages.{i}.{old}", f"{new}{i + 1}") for i in range(4) for old, new in (("blocks", "block"), ("norm", "norm"))),
    ("stages.0.1", "layer1"),
    *((f"stages.{i}", f"layer{i + 1}") for i in (1, 2, 3)),
    ("mlp.dwconv", "mlp.dwconv.dwconv"),
    ("backbone", "shared_encoder"),
    ("up.0", "up"),
    *_GATES,
    ("attention.temperature", "temperature"),
    *((f"qkv.{i}.scales.{j}", f"DWConv{3 + 2 * j}_{i + 1}.weight") for i in range(3) for j in range(3)),
    *((f"qkv.{i}.point", f"PConv{i + 1}") for i in range(3)),
    *_numbered("qkv", (f"PConv_{i}" for i in (1, 2, 3))),
    *_numbered("cdffn.local.branches", (f"cdffn.LE.Dconv{d}" for d in (3, 5, 7, 9, 12))),
    *((f"Dconv{d}.6.0", f"Dconv{d}.6") for d in (3, 5, 7, 9, 12)),
    ("cdffn.local.merge", "cdffn.LE.out"),
    ("norms.0", "norm"),
    ("project", "project_out"),
    *_under("cdffn", "module1.ffn", expand="project_in", filter="dwconv0"),
    *_under("afs", "HIM", merge="out", attention="JA"),
    ("fpsa", "module1.attn_F"),
    ("spsa", "module1.attn_S"),
    *(
        row
        for i in range(4)
        for row in _under(
            f"fsdt.{i}",
            f"FSDT{5 - i}",
            narrow="conv1",
            bypass="res",
            merge="reduce",
            HIM="module1.HIM",
            norm1="module1.norm1.body",
            norm2="module1.norm2.body",
        )
    ),
    *_atrous("dse", "DSE"),
    *_under("dse", "DSE", head="out", merge="head", bypass="res"),
    ("edge.head", "out_edge"),
    *_under("edge", "edge", first="conv0", second="conv1", refine="conv", merge="out"),
    *(row for i in range(3) for row in _under(f"djo.{i}", f"DJO_{i + 1}", local="conv3", head="out")),
]

_DPUFORMER = [
    *(
        (f"stages.{i}.embed.{j}", f"patch_embed{i + 1}.{new}")
        for i in range(4)
        for j, new in enumerate(("proj", "norm"))
    ),
    *((f"stages.{i}.{old}", f"{new}{i + 1}") for i in range(4) for old, new in (("blocks", "block"), ("norm", "norm"))),
    ("backbone", "shared_encoder"),
    *_numbered("local.scales", (f"local.dwconv{side}" for side in (3, 5, 7))),
    *_under("local", "local", first="pconv0", last="out"),
    *_under("fms", "fms", squeeze="weight.0", norm="weight.1", excite="weight.3"),
    *_numbered("glma.reduce", ("glma.sr", "glma.norm")),
    *_under("glma", "attn", query="q", key_value="kv", project="proj", fms="fusion"),
    *_under("glffn", "mlp", expand="fc1", project="fc2", cascade="dwconv.dwconv3", filter="dwconv.dwconv3_1"),
    *_atrous("daspp", "DASPP"),
    ("daspp.merge", "DASPP.out"),
    ("head", "out"),
    *_GATES,
    ("attention.temperature", "temperature"),
    *_numbered("acfa.deep", (f"acfa.qkv{i}conv_3_1" for i in (1, 2, 3))),
    *_numbered("acfa.skip", (f"acfa.qkv{i}conv_3_2" for i in (1, 2, 3))),
    *_numbered("acfa.project", ("acfa.project_out", "fusion.project_out")),
    ("acfa.norm", "fusion.norm1.body"),
    *_under("acfa", "fusion.attn", point="qkv1conv_1_1", local="Local", fms="FFT"),
    *_numbered("sem.branches", ("sem.conv0", "sem.AConv3", "sem.AConv5", "sem.AConv7")),
    *_under("sem", "MRA", first="conv1", merge="out"),
    *(
        row
        for i in range(4)
        for row in _under(
            f"levels.{i}",
            f"decoder{5 - i}",
            skip="conv_x",
            deep="conv_x0",
            attention="Joint_attention",
            bypass="conv1",
            merge="out",
        )
    ),
]

_DAFNET = [
    ("backbone.stem", "encoder.C1"),
    *_numbered("backbone.stages", (f"encoder.C{i}" for i in (2, 3, 4, 5))),
    # The release takes the softmax over what it calls the query.
    *(("query", "conv_k"), ("key", "conv_q"), ("value", "conv_v"), ("mean", "cr.avg_fc"), ("peak", "cr.max_fc")),
    *_numbered("narrow", (f"conv_{i}" for i in range(3))),
    *((f"attention.{i}.attention.{j}", f"attention.{i}.SA{j}") for i in range(2) for j in range(3)),
    *_numbered("attention", (f"encoder.GCA{i}" for i in ("2.cpa", "3.cpa", "4.sau", "5.sau"))),
    ("score", "conv"),
    *((f"gfa.{i}", f"encoder.GCA{i + 2}.gfa") for i in range(4)),
    *((f"fluid.{i}.{2 * j}", f"encoder.AF{i + 3}.conv_{j + 1}.conv") for i in range(3) for j in range(3)),
    *(
        (f"units.{i}.{j}.{k}", f"decoder.du_{5 - i}.{step}.{layer}")
        for i in range(4)
        for j, step in enumerate(("unit_conv", "bottle_neck.0", "bottle_neck.1", "bottle_neck.2"))
        for k, layer in enumerate(("conv", "bn"))
    ),
    *(
        (f"{head}.{2 * j}", f"head.{i}.conv_{j + 1}.conv")
        for i, head in enumerate(("mask_head", "edge_head"))
        for j in range(4)
    ),
]


@dataclass(frozen=True)
class Release:
    #: The start of some key that no other network has.
    marker: str
    renames: Renames
    #: A pattern for tensors that the release stores and never uses.
    unused: str = "(?!)"
    #: A pattern for keys whose real names are unknown, and which are therefore matched by their order.
    by_order: str = "(?!)"

    def name(self, ours: str) -> str:
        key = f".{ours}."
        for old, new in self.renames:
            key = key.replace(f".{old}.", f".{new}.")
        return key[1:-1]


RELEASES = {
    "udcnet": Release("FSDT5.", _UDCNET, unused=r"FSDT\d\.module1\.project_out\."),
    "dpuformer": Release("DASPP.", _DPUFORMER, unused=r"decoder\d\.fusion\.attn\.batch\."),
    "dafnet": Release("encoder.GCA2.", _DAFNET, by_order=r"encoder\.C\d\."),
}
