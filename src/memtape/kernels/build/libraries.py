"""Less work for LLVM.

Numba optimises and assembles every helper by itself, and then again inside each caller, whose code
is all that ever runs. And most of our loops are written in vectors, so they need no vectoriser.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from numba.core import registry
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock


def _is_wrapper(function: Any) -> bool:
    """Whether it only unpacks Python's arguments, which takes much code and little time."""
    return function.name.startswith("_ZN7cpython")


class _Library(JITCodeLibrary):
    """The code of one function, with that of its helpers."""

    #: The function that is being built. It and Numba's runtime are entered by their address.
    entered = ""

    def add_ir_module(self, module: Any) -> None:
        for wrapper in filter(_is_wrapper, module.functions):
            wrapper.attributes.add("noinline")
            wrapper.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        builder, passes = self._builder(0), llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(module, builder)

    def _optimize_final_module(self) -> None:
        functions = list(self._final_module.functions)
        if any(map(_is_wrapper, functions)) or self.name in (self.entered, "nrt"):
            self._optimize_entry()
            if self.name == self.entered:  # Nothing links it in, so its cache needs only names.
                names = [own.name for own in self._final_module.functions if not own.is_declaration]
                stubs = (f'define void @"{name}"() {{ ret void }}' for name in names)
                self._shared_module = llvm.parse_assembly("\n".join(stubs))
            return
        self._shared_module = self._final_module.clone()
        for own, shared in zip(functions, self._shared_module.functions, strict=True):
            if not own.is_declaration:
                if own.linkage == llvm.Linkage.external:
                    shared.linkage = llvm.Linkage.linkonce_odr
                own.linkage = llvm.Linkage.available_externally

    def _optimize_entry(self) -> None:
        builder = self._builder(2)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, builder)

    def _builder(self, level: int) -> Any:
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
        return llvm.create_pass_builder(self._codegen._tm, options)


class _Vectorized(_Library):
    _optimize_entry = JITCodeLibrary._optimize_final_module


@contextlib.contextmanager
def building(name: str, vectorizes: bool) -> Iterator[None]:
    """It holds Numba's lock, so that no other program's functions are compiled this way."""
    with global_compiler_lock:
        codegen = registry.cpu_target.target_context.codegen()
        before, collects = codegen._library_class, gc.isenabled()
        kind = _Vectorized if vectorizes else _Library
        codegen._library_class = type("Library", (kind,), {"entered": name})
        gc.disable()  # Looking for garbage would take an eighth of the compiler's time.
        try:
            yield
        finally:
            codegen._library_class = before
            if collects:
                gc.enable()
