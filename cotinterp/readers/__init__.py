"""Reading question files, label sheets and transcripts as people save them.

    a file -> rows (tables, sheets, workbooks, arrow) -> named columns (columns)
           -> questions (options, answer_keys), labels, or transcripts/

A reader never guesses: where a file is ambiguous, it raises an `InputError` that names the file,
the place in it, the cause and the fix.
"""
