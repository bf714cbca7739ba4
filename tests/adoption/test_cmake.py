"""C++ trainers, by docs/cpp.md."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import snippets
import torch

FIND = "find_package(rlguard 0.1 REQUIRED)"
FIND_TORCH = f'find_package(Torch REQUIRED PATHS "{torch.utils.cmake_prefix_path}")\n'
# Each set of kernels takes minutes, and the other suites test them all.
# With the flags of CI, ccache has the rest.
FEW_KERNELS = "-DRLGUARD_WERROR=ON -DRLGUARD_CUDA=OFF -DRLGUARD_CPU_TARGETS="
OUTPUT = snippets.marked("output: main.cpp")


def write_trainer(folder, way=FIND):
    (folder / "main.cpp").write_text(snippets.marked("file: main.cpp"))
    (folder / "CMakeLists.txt").write_text(
        snippets.marked("file: CMakeLists.txt").replace(FIND, way)
    )


def torch_choices():
    """A CUDA build of torch can only be found where there is a toolkit."""
    return ["", FIND_TORCH] if torch.version.cuda is None or shutil.which("nvcc") else [""]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, shell):
    """Installed, and then moved, with the build gone."""
    folder = tmp_path_factory.mktemp("package")
    script = snippets.marked("run: install").replace("build-install", str(folder / "build"))
    shell(script.replace("-S .", f"-S . {FEW_KERNELS}"), snippets.ROOT, PREFIX=folder / "first")
    shell("cpack -B ..", folder / "build")
    shutil.rmtree(folder / "build")
    return (folder / "first").rename(folder / "moved")


def test_find_package_with_and_without_torch_found_first(prefix, tmp_path, shell):
    for before in torch_choices():
        write_trainer(tmp_path, before + FIND)
        assert shell(snippets.marked("run: trainer"), tmp_path, PREFIX=prefix).endswith(OUTPUT)


def test_the_readmes_cpp_compiles_and_does_what_it_says(prefix, tmp_path, shell):
    before, after = snippets.blocks(snippets.ROOT / "README.md", "cpp")
    write_trainer(tmp_path)
    (tmp_path / "main.cpp").write_text(f"""
        #include <rlguard/rlguard.h>
        #include <torch/types.h>
        #include <iostream>
        int main() {{
          auto log_probs = torch::zeros({{4, 1024}}).requires_grad_();
          auto old_log_probs = torch::zeros({{4, 1024}}), mask = torch::ones({{4, 1024}});
          auto advantages = mask;
          old_log_probs[3].slice(0, 17, 19) = NAN;
          {{ {before} std::cout << loss.item<float>() << std::endl; }}
          {after}
        }}""")
    *_, naive, warning = shell(
        snippets.marked("run: trainer"), tmp_path, PREFIX=prefix
    ).splitlines()
    assert naive.endswith("nan")
    assert after.splitlines()[-1].removeprefix("// ") in warning


def test_the_cpp_of_the_guard_and_of_explain_runs(prefix, tmp_path, shell):
    (guard,), (explain,) = (
        snippets.blocks(snippets.ROOT / f"docs/{page}.md", "cpp") for page in ("guard", "nan")
    )
    write_trainer(tmp_path)
    (tmp_path / "main.cpp").write_text(f"""
        #include <rlguard/rlguard.h>
        #include <torch/torch.h>
        #include <iostream>
        int main() {{
          torch::nn::Linear model(3, 2);
          torch::optim::SGD optimizer(model->parameters(), 0.1);
          const auto batch = torch::ones({{4, 3}});
          const auto loss_of = [&](auto x) {{ return (model(x).abs() * -1).sqrt().sum(); }};
          {guard}
          {explain}
          return model->weight.isfinite().all().item<bool>() ? 0 : 1;
        }}""")
    output = shell(snippets.marked("run: trainer"), tmp_path, PREFIX=prefix)
    assert "the step was skipped" in output
    assert "aten::sqrt" in output


def test_the_archive_holds_the_installed_package(prefix):
    (archive,) = prefix.parent.glob("rlguard-*-torch*.tar.gz")
    with tarfile.open(archive) as files:
        packed = {file.name.partition("/")[2] for file in files if not file.isdir()}
    assert packed == {str(x.relative_to(prefix)) for x in prefix.rglob("*") if not x.is_dir()}


def test_the_package_names_no_folder_of_its_build(prefix):
    for file in prefix.glob("lib*/cmake/rlguard/*"):
        for folder in (snippets.ROOT, prefix.parent, Path(torch.__file__).parent):
            assert str(folder) not in file.read_text(), file


def test_only_the_public_api_is_exported(prefix):
    (library,) = prefix.glob("lib*/librlguard.so.0.1")
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", "-j", library], text=True)
    symbols = [
        re.sub(r"^(typeinfo|typeinfo name|vtable) for ", "", s) for s in listing.splitlines()
    ]
    headers = "".join(header.read_text() for header in prefix.glob("include/rlguard/*.h"))
    assert any(symbol.startswith("rlguard::policy_loss(") for symbol in symbols)
    for symbol in symbols:
        outer = re.match(r"rlguard::(\w+)", symbol)
        assert outer, symbol
        assert re.search(rf"RLGUARD_API.*\b{outer[1]}\b", headers), symbol


def test_a_later_version_or_another_torch_is_refused(prefix, tmp_path, shell):
    write_trainer(tmp_path, FIND.replace("0.1", "1.0"))
    assert "version: 0.1" in shell(snippets.marked("run: trainer"), tmp_path, False, PREFIX=prefix)
    write_trainer(tmp_path, f"set(RLGUARD_TORCH_ROOT {tmp_path} CACHE PATH other)\n{FIND}")
    for name, text in (
        ("ATen/core/Tensor.h", ""),
        ("torch/headeronly/version.h", "VERSION_MAJOR 9\n#define TORCH_VERSION_MINOR 1"),
    ):
        (tmp_path / "include" / name).parent.mkdir(parents=True)
        (tmp_path / "include" / name).write_text(text)
    refusal = shell(snippets.marked("run: trainer"), tmp_path, False, PREFIX=prefix)
    assert f"but {tmp_path} is 9.1" in " ".join(refusal.split())


@pytest.mark.slow
@pytest.mark.parametrize(("way", "build_type"), [("subdirectory", "Release"), ("fetch", "")])
def test_from_source_brings_no_tests_and_no_flags(way, build_type, repository, tmp_path, shell):
    options = f"""{FEW_KERNELS} -DCMAKE_BUILD_TYPE={build_type} -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
        -DRLGUARD_SOURCE={snippets.ROOT} -DRLGUARD_URL=file://{repository} \
        -DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which("ccache") or ""}"""
    for before in torch_choices():
        write_trainer(tmp_path, before + snippets.marked(f"file: {way}"))
        script = snippets.marked("run: trainer").replace("-S .", f"-S . {options}")
        assert shell(script, tmp_path, PREFIX="").endswith(OUTPUT)
    commands = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert not [c for c in commands if re.search("/(tests|examples|bench)/", c["file"])]
    (own,) = (c["command"] for c in commands if c["file"] == str(tmp_path / "main.cpp"))
    assert not re.search(r" -[Wfm]| -DFMT|/src\b", own)
    assert ("-O" in own) == bool(build_type)
    assert "Installing" not in shell("cmake --install build --prefix installed", tmp_path)


def test_the_scalar_formulas_need_no_torch(prefix, tmp_path, shell):
    write_trainer(
        tmp_path,
        "set(RLGUARD_TORCH_ROOT nowhere CACHE PATH none)\n"
        "find_package(rlguard REQUIRED COMPONENTS scalar)",
    )
    lists = tmp_path / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("rlguard::rlguard", "rlguard::scalar"))
    (tmp_path / "main.cpp").write_text("""
        #include <rlguard/scalar.h>
        #include <cstdio>
        int main() { std::printf("%.6f\\n", rlguard::scalar::ppo(-1.0, -1.125, 2.0).slope); }""")
    assert shell(snippets.marked("run: trainer"), tmp_path, PREFIX=prefix).endswith("-2.266297\n")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_the_scalar_formulas_compile_for_a_gpu(prefix, tmp_path, shell):
    (tmp_path / "kernel.cu").write_text(
        snippets.marked("file: kernel.cu")
        + """
        template <class T> __global__ void all(T* x) {
          using namespace rlguard::scalar;
          x[0] = log_ratio(x[1], x[2]).slope + cispo(x[1], x[2], x[3]).value +
                 sapo(x[1], x[2], x[3]).slope + kl_estimate(x[1], x[2]).value +
                 value_loss(x[1], x[2], x[3]).slope + log1mexp(x[1]).value +
                 tanh_normal_log_prob(x[1], x[2], x[3]).slope;
        }
        template __global__ void all(float*);
        template __global__ void all(double*);"""
    )
    shell(f"nvcc -std=c++20 --Werror=all-warnings -I{prefix}/include -c kernel.cu", tmp_path)
    assert (tmp_path / "kernel.o").stat().st_size > 0


def test_a_loss_of_ones_own_gets_cpu_and_cuda_kernels(prefix, tmp_path, shell):
    has_nvcc = shutil.which("nvcc") is not None
    write_trainer(
        tmp_path, "set(CMAKE_CUDA_ARCHITECTURES 90)\nenable_language(CUDA)\n" * has_nvcc + FIND
    )
    with (tmp_path / "CMakeLists.txt").open("a") as lists:
        lists.write(snippets.marked("file: loss"))
    shutil.copy(snippets.ROOT / "examples/custom_loss/huber.h", tmp_path)
    (tmp_path / "main.cpp").write_text(f"""{snippets.marked("file: huber.cpp")}
        #include <iostream>
        #include <ATen/ops/tensor.h>
        const rlguard::CustomLoss<rlguard::math::Huber> misnamed("huber loss", {{"a", "b"}});
        int main() {{
          try {{ misnamed({{at::tensor(1.0), at::tensor(1.0)}}); return 1; }}
          catch (c10::ValueError&) {{}}
          auto values = at::tensor({{0.5, 4.0, 1.0, 9.0}}).requires_grad_();
          auto targets = at::tensor({{0.0, 0.0, double(NAN), 0.0}});
          auto mask = at::tensor({{1, 1, 1, 0}});
          {snippets.marked("file: call")}
          loss.value.backward();
          std::cout << loss.health << ' ' << loss.value.item<double>()
                    << ' ' << values.grad()[1].item<double>()
                    << ' ' << loss.metrics.at("linear_share").item<double>() << std::endl;
        }}""")
    assert shell(snippets.marked("run: trainer"), tmp_path, PREFIX=prefix).endswith(
        "huber_loss: targets[2] is nan; 1 of 3 kept positions skipped 3.0625 1 0.5\n"
    )
    assert (b"dense_kernel" in (tmp_path / "build/trainer").read_bytes()) == has_nvcc


def test_a_formula_that_lacks_a_step_is_told_which(prefix, tmp_path, shell):
    (tmp_path / "formula.cpp").write_text("""
        #include <rlguard/math/shapes.h>
        struct Square : rlguard::math::Map {
          static constexpr int kInputs = 1, kOutputs = 1;
        };
        rlguard::math::FormulaList<Square> listed;""")
    errors = shell(f"c++ -std=c++20 -fsyntax-only -I{prefix}/include formula.cpp", tmp_path, False)
    assert "a formula with outputs needs map(params, plan, run)" in errors
