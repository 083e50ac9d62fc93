package image

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Decompress returns the plain bytes of a stream in gzip, zstd or bzip2, and any other as it is.
// Damage to the stream is ErrInvalid, while an error from r comes back unchanged. Close leaves r open.
func Decompress(r io.Reader) (io.ReadCloser, error) {
	in := &input{r: r, left: MaxLayerBytes, tooLong: invalid("the layer is past the limit of %d bytes", int64(MaxLayerBytes))}
	buffered := bufio.NewReaderSize(in, 64<<10)
	head, _ := buffered.Peek(10) // a short stream is the tar reader's to judge
	if in.failed != nil {
		return nil, in.failed
	}
	switch {
	case bytes.HasPrefix(head, []byte("\x1f\x8b\x08")):
		const problem = "its gzip stream is damaged"
		z, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, in.blame(problem, err)
		}
		return io.NopCloser(explainingReader{z, in, problem}), nil
	case isZstd(head):
		// With no goroutine of its own, the decoder cannot be left waiting for r.
		z, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindowBytes))
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{explainingReader{z, in, "its zstd stream is damaged"}, z.IOReadCloser()}, nil
	case len(head) == 10 && string(head[:3]) == "BZh" && string(head[4:]) == "1AY&SY":
		return io.NopCloser(explainingReader{bzip2.NewReader(buffered), in, "its bzip2 stream is damaged"}), nil
	case bytes.HasPrefix(head, []byte("\xfd7zXZ\x00")):
		return nil, invalid("xz is not supported: use gzip, zstd or a plain tar")
	}
	return io.NopCloser(buffered), nil
}

// isZstd recognises both a data frame and a skippable frame.
func isZstd(head []byte) bool {
	return len(head) >= 4 && (string(head[:4]) == "\x28\xb5\x2f\xfd" || head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18")
}

// input bounds a stream and remembers its failure, which a decoder may disguise or swallow.
type input struct {
	r       io.Reader
	left    int64
	tooLong error
	failed  error
}

func (in *input) Read(p []byte) (int, error) {
	if in.failed != nil {
		return 0, in.failed
	}
	n, err := in.r.Read(p)
	in.left -= int64(n)
	if in.left < 0 {
		err = in.tooLong
	}
	if err != nil && err != io.EOF { // A wrapped io.EOF is a failure, not the end.
		in.failed = err
	}
	return n, err
}

// blame explains a decoder's error: the stream's own failure if it had one, and else bad content.
func (in *input) blame(problem string, decoding error) error {
	if in.failed != nil {
		return in.failed
	}
	return invalid("%s: %v", problem, decoding)
}

// explainingReader is a decoder of in, whose errors are explained.
type explainingReader struct {
	decoder io.Reader
	in      *input
	problem string
}

func (b explainingReader) Read(p []byte) (int, error) {
	n, err := b.decoder.Read(p)
	if err != nil && (b.in.failed != nil || !errors.Is(err, io.EOF)) {
		err = b.in.blame(b.problem, err)
	}
	return n, err
}
