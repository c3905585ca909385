"""Input that could end the process raises instead."""

import sys

import numpy as np
import pytest
import tensorfile


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_no_length_or_size_aborts_the_process(python):
    code = """
        import itertools, resource
        import numpy as np, tensorfile as tf

        class Liar(list):
            def __len__(self):
                return 2**40

        class Described:
            def __init__(self, **fields):
                usual = {"shape": (1,), "typestr": "<f4", "data": (4096, False), "version": 3}
                self.__cuda_array_interface__ = usual | fields

        endless, t = range(2**40), tf.as_tensor(np.ones((2, 3)))
        vast = np.broadcast_to(np.int64(0), 2**40)
        tf.save("a.safetensors", {"w": t})
        rows = tf.Dataset("a.safetensors")
        appender = tf.Dataset.create("rows", {"x": ("i64", (None,))})
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        assert t.gather(Liar([0])).shape == t[:1].reshape(Liar([1, 3])).shape == (1, 3)
        for call in '''
            t.reshape(endless)
            t.reshape(itertools.repeat(1))
            t.transpose(endless)
            t.gather(endless)
            t.gather(vast)
            t.reshape(2**62, 2**62, -1)
            tf.as_tensor(vast).copy()
            tf.as_tensor(Described(strides=endless))
            tf.pack(vast)
            tf.SharedTensor.create("u8", endless)
            tf.SharedTensor.attach("absent", "u8", endless)
            tf.open("a.safetensors", dtype="u8", shape=endless)
            tf.writer("b.npy", {"data": ("u8", endless)})
            tf.save("b.gguf", {"w": t}, {"key": vast})
            tf.edit("a.safetensors").overwrite("w", vast, t)
            tf.Order(2**40)[:]
            tf.Order(2**40)[::2]
            tf.Order(5, steps=endless)
            tf.Order(5, steps=(("resume", endless),))
            tf.Dataset.create("other", {"x": ("u8", endless)})
            appender.append({"x": endless})
            appender.append({"x": [vast]}) if False else rows[vast]
            rows.select(endless)
            rows.lengths("w", endless)
            next(rows.batches(2**40, tf.Order(2**40)))
        '''.strip().splitlines():
            try:
                eval(call.strip())
            except (MemoryError, ValueError, TypeError, IndexError):
                continue
            print(call)
    """
    assert python(code) == ""


def test_a_tensors_file_object_refuses_to_read_into_the_tensor():
    array = np.arange(64, dtype=np.uint8)
    with tensorfile.as_tensor(array[:32]).open() as file:
        with pytest.raises(ValueError, match="shares memory"):
            file.raw.readinto(array[16:])
        assert file.raw.readinto(array[32:]) == 32
    assert array.tolist() == [*range(32)] * 2
