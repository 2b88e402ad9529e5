"""Run a program on each record of one FASTA file, shared among all workers and machines. This one counts residues.

shardrun --cut examples/fasta_records.py:records --split 50 proteins.fasta lengths/ -- awk 'NR>1{n+=length}END{print n}'
"""


def records(item):
    with item.open() as file:
        record = []
        for line in file:
            if line.startswith(b">") and record:
                yield _part(record)
                record = []
            record += [line] if line.strip() else []
        if record:
            yield _part(record)


def _part(record):
    return {"id": record[0][1:].split()[0].decode()}, b"".join(record)
