"""Building an index and changing it.

`build`, `update`, `sync`, `recompress` and `cache` are the operations. Each makes one commit through `IndexWriter`.
A passage passes through these modules, in order:

    reading          Parses the collection and checks its metadata
    spool            Copies it to a temporary SQLite file, where each passage has a row number
    source           Selects the rows to encode, with their vectors if the caller supplied them
    plan             Splits the rows into chunks: a training sample, and the remainder
    worker           Encodes, pools and compresses one chunk, in this process or on Ray
    workspace        Saves each finished chunk, so that an interrupted change resumes
    segment_builder  Runs the workers, trains the codec on the sample, and merges the chunks into segments
    writer           Commits: Lucene (`lucene_side`), then the row arrays (`segments`), then the manifest
"""
