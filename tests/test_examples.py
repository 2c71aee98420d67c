"""The examples learn from real images, locally and on Spark, and the driver predicts with them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import spark

EXAMPLES = Path(__file__).parent.parent / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def fashion(need):
    need(FASHION.exists(), "Install Debian's dataset-fashion-mnist to train on the full data.")
    return FASHION


def accuracy_of(script, *arguments, **variables):
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert "[1,0]<stdout>:Epoch 2" in done.stdout
    return float(done.stdout.rpartition("Test accuracy:")[2])


@pytest.mark.parametrize("script", ["train_keras.py", "train_torch.py"])
def test_fashion_mnist_on_local_ranks(script, fashion):
    assert accuracy_of(script, "--data", fashion) >= 0.80


def test_digits_on_tf_keras_with_a_ckpt_file():
    assert accuracy_of("train_keras.py", TF_USE_LEGACY_KERAS="1") >= 0.80


def maggy_example(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, float(done.stdout.rpartition("Test accuracy:")[2])


def test_the_deepspeed_notebook_trains_in_float16_on_cpus(fashion):
    shown, accuracy = maggy_example(
        "maggy_deepspeed.py", "--width=3", "--rows=400", "--data", fashion
    )
    assert "0: Peak memory" in shown
    assert accuracy >= 0.45


def test_the_resnet_notebook_learns_a_petastorm_data_set_by_heart():
    url = (Path(__file__).parent / "data" / "petastorm-fashion").as_uri()
    options = "--channels=1", "--width=8", "--epochs=30", "--batch-size=16"
    shown, accuracy = maggy_example("maggy_resnet.py", url, url, *options)
    assert f"0: Epoch 30: test accuracy {accuracy:.3f}" in shown
    assert accuracy >= 0.5


@pytest.mark.spark
def test_lightning_in_one_process_and_under_torch_distributor():
    code = f"""if True:
        import sys; sys.path.insert(0, {str(EXAMPLES)!r})
        import train_lightning
        from support import spark
        with spark.session("local[2]"):
            print(*(train_lightning.run(mode, epochs=3) for mode in ("plain", "local", "cluster")))
    """
    tests = Path(spark.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tests)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Tested on 1000 images in all") == 3
    assert done.stdout.count("Starting with 2 processes") == 2
    # Answering with the mean image gives 0.067.
    assert max(map(float, done.stdout.splitlines()[-1].split())) < 0.06


@pytest.mark.spark
@pytest.mark.parametrize("master", ["local[2]", "local-cluster[2,1,1024]"])
def test_fashion_mnist_on_spark(master, fashion):
    code = f"""if True:
        import sys; sys.path.insert(0, {str(EXAMPLES)!r})
        import pathlib, train_keras, train_torch
        from support import spark
        with spark.session({master!r}):
            print(*(e.run(2, pathlib.Path({str(fashion)!r})) for e in (train_keras, train_torch)))
    """
    # In a process of its own, since the driver's TensorFlow would stay in this one for good.
    tests = Path(spark.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tests)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"as 2 ranks in a Spark barrier job on {master}") == 2
    keras_accuracy, torch_accuracy = map(float, done.stdout.splitlines()[-1].split())
    assert min(keras_accuracy, torch_accuracy) >= 0.80
