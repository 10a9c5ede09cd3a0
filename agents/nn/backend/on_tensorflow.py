"""The back end on TensorFlow. Its docstrings hold for JAX too."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import optree
import tensorflow as tf

Extra = TypeVar("Extra")
Result = TypeVar("Result")
# In a plain graph, a short loop runs faster written out. XLA would take far longer to compile it.
_MOST_UNROLLED = 20
_xla: ContextVar[bool | None] = ContextVar("xla", default=False)  # of the function being traced


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def to_tensor(x: Any) -> Any:
    """Do `keras.ops.convert_to_tensor`, without its slow checks."""
    return x if isinstance(x, tf.Tensor) else tf.constant(x)


class _Graphs:
    """A function's graph for each shape of its arguments.

    `tf.function` keeps such graphs too, but needs half a millisecond of Python to choose one.
    """

    def __init__(self, function: Callable[..., Any], xla: bool | None) -> None:
        self._function, self._xla = function, xla
        self._graphs: dict[object, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        """Do all of a call's work in Python, and return the rest, for any thread to run.

        A graph's name holds a count of all earlier tensors, and is the key of its cached code. So
        graphs that two threads built at once would be compiled anew in every process.
        """
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(cast(Any, arguments))
        tensors = list(map(to_tensor, leaves))
        key = (structure, *((x.dtype, x.shape) for x in tensors))
        if key not in self._graphs:
            specs = structure.unflatten(tf.TensorSpec(x.shape, x.dtype) for x in tensors)
            with _tracing(self._function, self._xla) as traceable:
                self._graphs[key] = traceable.get_concrete_function(*specs)
        graph = self._graphs[key]
        inputs = [x for x in tf.nest.flatten(structure.unflatten(tensors)) if x is not None]
        return lambda: graph.function_type.pack_output(
            graph.inference_fn.call_flat(*inputs, *graph.captured_inputs)
        )


@contextlib.contextmanager
def _tracing(function: Callable[..., Any], xla: bool | None) -> Iterator[Any]:
    token = _xla.set(xla)
    try:
        yield tf.function(function, jit_compile=bool(xla), autograph=False)
    finally:
        _xla.reset(token)


def jit(function: Callable[..., Any], *, xla: bool | None) -> Callable[..., Any]:
    """Compile a pure function of nested tensors. Its results stay on the device.

    If `xla` is None, XLA compiles only the parts that are `fused`.
    """
    return _Graphs(function, xla)


def fused(part: Callable[[], Result], *, if_: bool) -> Result:
    """Call a part of a `jit` function that suits XLA, and through which no gradient passes."""
    if not if_ or _xla.get() is not None:
        return part()
    with _tracing(part, True) as traceable:
        graph = traceable.get_concrete_function()
    return cast(Result, graph())


bind: Callable[..., Callable[[], Any]] = _Graphs.bind
"""Takes a function from `jit`, and its arguments."""


def dry_run(function: Callable[[], object]) -> None:
    """Call the function once, as cheaply as possible, for its side effects in Python."""
    function()


def gradient(function: Callable[[Any], tuple[Any, Extra]], at: Any) -> tuple[Any, Extra]:
    """Return the gradient of a function's first result at nested tensors, and its second result."""
    with tf.GradientTape() as tape:
        tape.watch(at)
        loss, extra = function(at)
    return tape.gradient(loss, at, unconnected_gradients=tf.UnconnectedGradients.ZERO), extra


def vjp(function: Callable[[Any], Any], at: Any, upstream: Any) -> tuple[Any, Any]:
    """Return a function's result at a tensor, and the tensor's gradient given the result's."""
    with tf.GradientTape() as tape:
        tape.watch(at)
        result = function(at)
    return result, tape.gradient(result, at, upstream)


def custom_gradient(
    function: Callable[..., tuple[Any, Callable[[Any], Any]]],
) -> Callable[..., Any]:
    """The function returns its result, and what maps the result's gradient to the arguments'."""
    return cast(Callable[..., Any], tf.custom_gradient(function))


def scan(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    """Run `state = step(state, input)` along the inputs' first axis, and stack all the states."""
    columns = tf.nest.flatten(inputs)
    if _xla.get() or columns[0].shape[0] > _MOST_UNROLLED:
        return _loop(step, first, inputs)
    states = [first]
    for given in zip(*map(tf.unstack, columns), strict=True):
        states.append(step(states[-1], tf.nest.pack_sequence_as(inputs, given)))
    return tf.nest.map_structure(lambda *parts: tf.stack(parts), *states[1:])


def _loop(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    """Do `tf.scan`, but push the states onto lists.

    `tf.scan` writes them by index, and XLA's gradient of that copies all of them in every step.
    """
    raw, each, length = tf.raw_ops, tf.nest.map_structure, tf.nest.flatten(inputs)[0].shape[0]
    arrays = each(lambda x: tf.TensorArray(x.dtype, length).unstack(x), inputs)

    def like(x: Any) -> dict[str, Any]:
        return {"element_shape": tf.shape(x), "element_dtype": x.dtype}

    def body(index: Any, state: Any, lists: Any) -> Any:
        state = step(state, each(lambda array: array.read(index), arrays))
        lists = each(lambda to, x: raw.TensorListPushBack(input_handle=to, tensor=x), lists, state)
        return index + 1, state, lists

    def stacked(states: Any, x: Any) -> Any:
        whole = raw.TensorListStack(input_handle=states, num_elements=length, **like(x))
        return tf.ensure_shape(whole, (length, *x.shape))

    empty = each(lambda x: raw.EmptyTensorList(max_num_elements=length, **like(x)), first)
    *_, lists = tf.while_loop(
        lambda *_: True, body, (0, first, empty), parallel_iterations=1, maximum_iterations=length
    )
    return each(stacked, lists, first)


@custom_gradient
def elu(x: Any) -> Any:
    """Do `keras.ops.elu`, with a gradient that is one operation on its result, and not three."""
    # TensorFlow's own kernel has this formula. XLA's has `expm1`, which takes twice as long.
    y = tf.where(x > 0, x, tf.exp(x) - 1) if _xla.get() and x.dtype == tf.float32 else tf.nn.elu(x)
    return y, lambda gradient: tf.raw_ops.EluGrad(gradients=gradient, outputs=y)


def take_rows(tensor: Any, rows: Any) -> Any:
    """Do `keras.ops.take` without its handling of negative indices, which slows small updates."""
    return tf.gather(tensor, rows)


def on_host(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Call NumPy code, which keeps the shape and type, from a function that is not for XLA."""
    result = tf.numpy_function(function, [tensor], tensor.dtype)
    result.set_shape(tensor.shape)
    return result


def normal(shape: tuple[int, ...], seed: Any) -> Any:
    """Draw from a seed of two uint32. On TensorFlow, `keras.random` takes no tensor as a seed."""
    if not _xla.get():
        return tf.random.stateless_normal(shape, tf.cast(seed, tf.int32))
    # XLA's own normals need a sine and a cosine, which a CPU computes one at a time.
    centred = 2 * uniform(shape, seed) - (1 - 2**-23)  # strictly between -1 and 1
    return 2**0.5 * tf.math.erfinv(centred)


def uniform(shape: tuple[int, ...], seed: Any) -> Any:
    generator = "threefry" if _xla.get() else "auto_select"  # on a CPU, XLA's default is slow
    return tf.random.stateless_uniform(shape, tf.cast(seed, tf.int32), alg=generator)
