"""Fine-tune a pretrained language model on a Spark DataFrame, with ZeRO, and survive a lost rank.

    pip install '.[spark,data,zero]' transformers
    python examples/finetune_gpt2.py --kill-at 25

It needs Java 17 or later, and downloads the model: by default Hugging Face's DistilGPT2, under
Apache-2.0. The default text is Python's language reference, which comes with it,
under the PSF licence.
"""

import argparse
import math
import os
import signal
import tempfile
from pydoc_data.topics import topics

import torch
from pyspark.sql import DataFrame, SparkSession, functions
from transformers import AutoModelForCausalLM, AutoTokenizer

import hvrun

TOKENS = 64  # in a row


def tokenized(text: DataFrame, model_name: str) -> DataFrame:
    """Cut each document into rows of equally many tokens, and mix the rows."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)

    @functions.udf(returnType="array<array<long>>", useArrow=False)
    def rows_of(document: str) -> list[list[int]]:
        ids = tokenizer.encode(document, verbose=False)
        return [ids[end - TOKENS : end] for end in range(TOKENS, len(ids) + 1, TOKENS)]

    rows = text.select(functions.explode(rows_of("value")).alias("tokens")).distinct()
    return rows.orderBy(functions.hash("tokens"), "tokens")  # a restart must find the same order


def perplexity(model: torch.nn.Module, rows) -> float:
    loader, total = hvrun.ParquetLoader(rows, batch_size=4, tensors="torch"), 0.0
    model.eval()
    with torch.no_grad():
        for batch in loader:
            tokens = batch["tokens"]
            total += model(tokens, labels=tokens).loss.item() * len(tokens)
    return math.exp(hvrun.weighted_mean(total / loader.rows, loader.rows))


def train(model_name: str, train_rows, test_rows, folder: str, save_every: int, kill_at: int):
    import horovod.torch as hvd

    hvd.init()
    model = AutoModelForCausalLM.from_pretrained(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    loader = hvrun.ParquetLoader(train_rows, batch_size=4, shuffle=True, tensors="torch")

    checkpoints = hvrun.Checkpoints(folder, keep=1)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    done = checkpoints.restore(**state) or 0
    before = checkpoints.values["before"] if done else perplexity(model, test_rows)
    if hvd.rank() == 0:
        hvrun.log_to_driver(f"Starting at step {done} of {len(loader)}")

    model.train()
    for step, batch in enumerate(loader, done + 1):
        if step == kill_at and hvd.rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = model(batch["tokens"], labels=batch["tokens"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        hvrun.log_metrics(loss=loss, step=step)
        if step % save_every == 0:
            checkpoints.save(step, before=before, **state)
    return model, before, perplexity(model, test_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", help="text files for Spark to read, each as one document")
    parser.add_argument("--rows", type=int, default=400, help="to use; a tenth are held out")
    parser.add_argument("--np", type=int, default=2)
    parser.add_argument("--zero", type=int, default=2, help="ZeRO's stage")
    parser.add_argument("--checkpoints", help="on a cluster, a folder or URL that all hosts reach")
    parser.add_argument("--save-every", type=int, default=20, help="steps")
    parser.add_argument("--kill-at", type=int, default=0, help="a step at which to kill rank 1")
    parser.add_argument("--out", help="a folder for the tuned model")
    options = parser.parse_args()

    spark = SparkSession.builder.getOrCreate()
    if options.text:
        text = spark.read.text(options.text, wholetext=True)
    else:
        text = spark.createDataFrame([[each] for each in topics.values()], "value string")
    rows = tokenized(text, options.model).limit(options.rows).cache()
    held_out = rows.count() // 10

    with tempfile.TemporaryDirectory() as folder:
        model, before, after = hvrun.HorovodRunner(
            np=options.np, zero=options.zero, max_restarts=2
        ).run(
            train,
            model_name=options.model,
            train_rows=hvrun.shard(rows.offset(held_out)),
            test_rows=hvrun.shard(rows.limit(held_out)),
            folder=options.checkpoints or folder,
            save_every=options.save_every,
            kill_at=options.kill_at,
        )
    print(f"Perplexity on held-out rows: {before:.1f} before, {after:.1f} after")
    if options.out:
        model.save_pretrained(options.out)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.out)


if __name__ == "__main__":
    main()
