import os
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir

from nomac.shift import reference
from nomac.shift.format import (
    LATTICES,
    Format,
    PackedMatrix,
    Pairs,
    activation_limit,
    pack,
    shift_terms,
    unpack,
)
from nomac.shift.kernels import cpu, loops, vector

formats = st.builds(Format, st.sampled_from(list(LATTICES)), st.sampled_from([1, 2]))
seeds = st.integers(0, 2**31)


@given(formats, seeds, st.integers(1, 9))
def test_packing_round_trips(format, seed, blocks):
    pairs = tiny.random_pairs(np.random.default_rng(seed), format, 3, blocks)
    packed = pack(pairs, format)
    assert packed.shape == (3, sum(format.sections(32 * blocks)))
    for name, values in vars(unpack(packed, format, 32 * blocks)).items():
        assert np.array_equal(values, getattr(pairs, name))


@given(st.sampled_from(list(LATTICES)), seeds)
def test_bases_are_exactly_orthogonal_and_equally_long_in_every_micro_block(lattice, seed):
    bases = tiny.random_pairs(np.random.default_rng(seed), Format(lattice), 4, 5).bases(Format(lattice))
    b1, b2 = (basis.reshape(4, 5, 32).astype(int) for basis in bases)
    assert not (b1 * b2).sum(-1).any()
    assert np.array_equal((b1 * b1).sum(-1), (b2 * b2).sum(-1))


@given(st.integers(-300, 300))
def test_shift_terms_sum_to_their_level(level):
    assert sum(sign << shift for sign, shift in shift_terms(level)) == level


def test_only_the_sum_lattice_needs_a_second_adder():
    terms = {name: max(len(shift_terms(level)) for level in levels) for name, levels in LATTICES.items()}
    assert terms == {"pot2": 1, "pot3": 1, "pot4": 1, "wide2": 1, "sum4": 2}


@given(
    formats,
    seeds,
    st.integers(1, 70),
    st.integers(1, 10),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([4, 6, 8, 16]),
)
def test_kernel_matches_the_reference_bit_for_bit(format, seed, rows, blocks, tokens, grouped, act_bits):
    rng, limit = np.random.default_rng(seed), activation_limit(act_bits)
    matrix = tiny.random_matrix(rng, format, rows, blocks, grouped)
    x = rng.integers(-limit, limit + 1, (tokens, 32 * blocks))
    wanted = reference.accumulate(x, matrix)
    assert np.array_equal(wanted, x @ matrix.integers().T)
    assert np.array_equal(cpu.accumulate(x, matrix, act_bits), wanted)


@pytest.mark.parametrize("lattice", LATTICES)
@pytest.mark.parametrize("act_bits", [8, 16])
def test_kernel_is_exact_at_the_extremes_of_the_widest_row(lattice, act_bits):
    format, blocks = Format(lattice), 4096
    zeros = np.zeros((1, blocks, 16), np.uint8)
    scales = np.full((1, blocks // 4, 2), format.scale_limit, np.int8)
    packed = pack(Pairs(zeros, zeros, zeros.astype(bool), zeros[..., 0]), format)
    matrix = PackedMatrix(format, 32 * blocks, packed, scales, np.ones(1, np.float32))
    x = np.array([[1], [-1]] * 3) * np.full(32 * blocks, activation_limit(act_bits))
    assert np.array_equal(cpu.accumulate(x, matrix, act_bits), x @ matrix.integers().T)


def test_kernel_gives_the_same_on_any_number_of_threads_and_past_one_panel():
    rng, threads = np.random.default_rng(0), torch.get_num_threads()
    matrix, x = tiny.random_matrix(rng, Format(), 200, 3, False), rng.integers(-127, 128, (1100, 96))
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            assert np.array_equal(cpu.accumulate(x, matrix, 8), x @ matrix.integers().T)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="forces x86 paths")
@pytest.mark.parametrize(("name", "features", "path"), [("haswell", "+avx2,+fma", "Avx2"), ("generic", "", "Portable")])
def test_other_vector_paths_match_the_reference(name, features, path):
    code = (
        f"import runpy; tests = runpy.run_path({__file__!r}); assert tests['cpu'].PATH.__name__ == {path!r}\n"
        "tests['test_kernel_matches_the_reference_bit_for_bit']()"
    )
    env = os.environ | {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "HYPOTHESIS_PROFILE": "ci",
        "CI": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


@pytest.mark.parametrize(("features", "instruction"), [("+neon", "smlal"), ("+neon,+dotprod", "sdot")])
def test_neon_code_is_generated(features, instruction):
    triple, module = "aarch64-unknown-linux-gnu", ir.Module()
    for name, loop, count in (
        ("decode", lambda v, *arguments: loops.decode_row(v, loops.by_codes, *arguments), 9),
        ("row", lambda v, *arguments: loops.multiply_rows(v, loops.by_codes, *arguments), 20),
        ("tile", lambda v, *arguments: loops.multiply_tile(v, v.TOKENS, *arguments), 8),
    ):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.i64] * count), name)
        builder = ir.IRBuilder(function.append_basic_block())
        loop(vector.best_for(triple, features)(builder), *function.args)
        builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert "tbl" in assembly
    assert instruction in assembly
