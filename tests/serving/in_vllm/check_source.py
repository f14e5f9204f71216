"""All that vLLM's source asks of a backend is served, refused at start-up, or in accounted.py."""

import ast
import inspect
from dataclasses import fields
from pathlib import Path

import accounted
import pytest
import source
from check_choice import chosen
from check_latent_layers import latent_layer
from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl, MLACommonImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import kernelcut
from kernelcut.integrations import vllm as plugin
from kernelcut.integrations.vllm._batch import Batch
from kernelcut.integrations.vllm._dense import KernelcutImpl
from kernelcut.integrations.vllm._latent import KernelcutLatentImpl, LatentBatch
from kernelcut.integrations.vllm._sparse import KernelcutSparseImpl, SparseBatch

ELSEWHERE = tuple(path for paths in accounted.ELSEWHERE.values() for path in paths)
PLUGIN = [
    node
    for path in Path(plugin.__file__).parent.glob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
]

pytestmark = pytest.mark.usefixtures("model_being_built")


def listed(by_reason):
    return set(" ".join(by_reason.values()).split())


def assert_accounted_for_by_file(read, served, table):
    """Equality, so that an entry which vLLM no longer needs must go too."""
    lacking = {
        path: sorted(names - served(path))
        for path, names in read.items()
        if not path.startswith(ELSEWHERE) and names - served(path)
    }
    assert lacking == {path: sorted(names.split()) for path, (names, reason) in table.items()}


def test_every_file_that_is_passed_over_exists():
    assert not [
        start for start in ELSEWHERE if not any(p.startswith(start) for p in source.texts())
    ]


def test_every_field_that_is_read_from_metadata():
    dense, latent, sparse = (
        {*dir(each), *(field.name for field in fields(each))}
        for each in (Batch, LatentBatch, SparseBatch)
    )
    read = source.metadata_fields()
    assert "shardq" in read["models/deepseek_v32/attention.py"]  # which only CUDA imports
    assert_accounted_for_by_file(
        read,
        lambda path: latent & sparse if "MLA" in source.texts()[path] else dense,
        accounted.METADATA_FIELDS,
    )


def test_every_attribute_that_is_read_from_an_impl():
    layer = latent_layer()
    impls = KernelcutImpl(4, 64, 1.0), KernelcutLatentImpl(**layer), KernelcutSparseImpl(**layer)
    served = {name for impl in impls for name in dir(impl)}
    assert_accounted_for_by_file(
        source.impl_attributes(), lambda path: served, accounted.IMPL_ATTRIBUTES
    )


def test_every_hook():
    answered = {
        getattr(node, "name", None) or getattr(node, "id", None) or getattr(node, "attr", None)
        for node in PLUGIN
        if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store)
    }
    assert source.hooks() - answered == {*accounted.REFUSED_HOOKS, *listed(accounted.HOOKS)}


@pytest.mark.parametrize(
    "traits",
    [
        *accounted.REFUSED_HOOKS.values(),
        {"use_pcp": True},
        {"use_pcp": True, "use_mla": True},
        {"use_pcp": True, "use_mla": True, "use_sparse": True},
    ],
)
def test_what_is_called_refused_is(traits):
    with pytest.raises(ValueError, match="kernelcut cannot serve this layer"):
        chosen(AttentionBackendEnum.CUSTOM, **traits)


@pytest.mark.parametrize("owner", accounted.READ_BY_STOCK)
def test_everything_that_the_stock_backends_honour(owner):
    ours = source.attributes(PLUGIN, {owner, "step", "parallel"})
    unread = source.attributes(source.stock_nodes(), {owner}) - ours
    assert unread == listed(accounted.READ_BY_STOCK[owner])


def test_every_keyword_of_the_stock_impls():
    ours = KernelcutImpl, KernelcutLatentImpl, KernelcutSparseImpl, MLACommonImpl, MLACommonBaseImpl
    methods = [*(impl.__init__ for impl in ours), KernelcutImpl.forward]
    taken = {name for method in methods for name in inspect.signature(method).parameters}
    stock = source.stock_nodes()
    theirs = source.parameters(stock, "Impl$", "__init__") | source.parameters(
        stock, "Impl$", "forward"
    )
    assert theirs - taken == listed(accounted.KEYWORDS)


@pytest.mark.parametrize("impl", [KernelcutLatentImpl, KernelcutSparseImpl])
def test_an_unknown_keyword_is_not_swallowed(impl):
    with pytest.raises(TypeError, match="new_mask"):
        impl(**latent_layer(new_mask=True))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("vllm_flash_attn/flash_attn_interface.py", "flash_attn_varlen_func"),
        ("_custom_ops.py", "reshape_and_cache_flash"),
        ("_custom_ops.py", "concat_and_cache_mla"),
        ("_custom_ops.py", "top_k_per_row_decode"),
        ("_custom_ops.py", "top_k_per_row_prefill"),
        ("utils/deep_gemm.py", "get_paged_mqa_logits_metadata"),
        ("v1/attention/ops/merge_attn_states.py", "merge_attn_states"),
    ],
)
def test_every_keyword_of_a_function_that_has_vllms_name(path, name):
    function = next(node for node in source.nodes(path) if getattr(node, "name", None) == name)
    theirs = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
    assert not theirs - set(inspect.signature(getattr(kernelcut, name)).parameters)
