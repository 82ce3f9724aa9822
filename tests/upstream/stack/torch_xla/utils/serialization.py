class TensorReference:
    def __init__(self, tid):
        self.tid = tid
