import pytest
from triton import cdiv

from megarun.ops.cuda.launcher import (
    FOR_FEW_ROWS,
    FOR_MANY_ROWS,
    MatmulShape,
    for_fp8_product,
    for_product,
)
from support import backends


def test_the_tests_of_equal_bits_reach_every_tile():
    products = [
        MatmulShape(n, 1, width) for n in backends.BATCH_SIZES for width in backends.GPU_WIDTHS
    ]
    assert {for_product(product, 2) for product in products} == {*FOR_FEW_ROWS, *FOR_MANY_ROWS}
    assert len({for_fp8_product(product, False) for product in products}) == len(FOR_MANY_ROWS)


@pytest.mark.parametrize("width", [4096, 6144, 28672, 128256])
def test_an_8b_models_products_fill_most_of_an_h100_at_any_batch_size(width):
    for num_rows in range(1, 1025, 16):
        product = MatmulShape(num_rows, 1, width)
        for tile in (for_product(product, 2), for_fp8_product(product, False)):
            num_programs = cdiv(num_rows, tile.tile_rows) * cdiv(width, tile.tile_outputs)
            assert num_programs > 132 / 2, num_rows


def test_many_experts_together_are_a_large_product():
    assert for_product(MatmulShape(8 * 8192, 128, 1536), 2) == for_product(
        MatmulShape(8192, 1, 28672), 2
    )
