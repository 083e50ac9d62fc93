package store

import (
	"cmp"
	"context"
	"crypto/md5" //nolint:gosec // for ETags
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"
	"gocloud.dev/gcerrors"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/store/stall"
)

const (
	// keptPrefix and an object's name make the name of an empty object, whose age stands in for
	// the other's. S3 could make the object itself young only by copying all of it.
	keptPrefix = "kept/"
	// S3 takes 10,000 parts, so this allows blobs of 156 GiB.
	partBytes = 16 << 20
	// removalsAtOnce is high enough that removing one day's trajectories takes less than a day.
	removalsAtOnce = 64
)

// bucket keeps objects in an S3-compatible service.
type bucket struct {
	objects *blob.Bucket
	client  *s3.Client
	name    string
	prefix  string
}

func openBucket(ctx context.Context, u *url.URL) (backend, error) {
	client, err := newS3Client(ctx, u.Query())
	if err != nil {
		return nil, err
	}
	objects, err := s3blob.OpenBucket(ctx, client, u.Host, &s3blob.Options{RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired})
	if err != nil {
		return nil, err
	}
	prefix := strings.Trim(u.Path, "/")
	if prefix != "" {
		prefix += "/"
	}
	return &bucket{objects: blob.PrefixedBucket(objects, prefix), client: client, name: u.Host, prefix: prefix}, nil
}

func newS3Client(ctx context.Context, query url.Values) (*s3.Client, error) {
	endpoint := query.Get("endpoint")
	if u, err := url.Parse(endpoint); endpoint != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return nil, fmt.Errorf("endpoint %q must start with http:// or https://", endpoint)
	}
	flags := map[string]bool{"use_path_style": endpoint != "", "anonymous": false, "instance_role": false}
	for name := range query {
		var err error
		if _, isFlag := flags[name]; isFlag {
			if flags[name], err = strconv.ParseBool(query.Get(name)); err != nil {
				return nil, fmt.Errorf("parameter %s must be true or false", name)
			}
		} else if name != "endpoint" && name != "region" && name != "profile" {
			return nil, fmt.Errorf("parameter %q is unknown: there are endpoint, region, profile, use_path_style, anonymous and instance_role", name)
		}
	}
	options := []func(*config.LoadOptions) error{
		config.WithRegion(query.Get("region")),
		config.WithSharedConfigProfile(query.Get("profile")),
		// The mode "auto", which the environment could choose, probes the metadata service.
		config.WithDefaultsMode(aws.DefaultsModeLegacy),
		config.WithRetryMaxAttempts(4),
		config.WithHTTPClient(awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) { stall.Guard(t, stall.Limit) })),
	}
	if !flags["instance_role"] {
		options = append(options, config.WithEC2IMDSClientEnableState(imds.ClientDisabled))
	}
	if flags["anonymous"] {
		options = append(options, config.WithCredentialsProvider(aws.AnonymousCredentials{}))
	}
	cfg, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return nil, fmt.Errorf("load the AWS configuration: %w", err)
	}
	return s3.NewFromConfig(cfg, func(o *s3.Options) {
		o.Region = cmp.Or(o.Region, "us-east-1")
		o.UsePathStyle = flags["use_path_style"]
		if endpoint != "" {
			o.BaseEndpoint = &endpoint
		}
		// Many services lack AWS's newer checksums, and the digest covers every read.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	}), nil
}

// spool returns a file with no name, so that a crash leaves nothing.
func (b *bucket) spool() (*os.File, error) {
	f, err := os.CreateTemp("", spoolPrefix)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (b *bucket) discard(f *os.File) { _ = f.Close() }

func (b *bucket) commit(ctx context.Context, f *os.File, name string) error {
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return b.upload(ctx, name, f)
}

func (b *bucket) upload(ctx context.Context, name string, r io.Reader) error {
	return b.explain(b.objects.Upload(ctx, name, r, &blob.WriterOptions{ContentType: "application/octet-stream", BufferSize: partBytes, MaxConcurrency: 2}))
}

func (b *bucket) open(ctx context.Context, name string, length int64) (io.ReadCloser, error) {
	r, err := b.objects.NewRangeReader(ctx, name, 0, length, nil)
	if errorCode(err) == "InvalidRange" { // the object is empty
		return http.NoBody, nil
	} else if err != nil {
		return nil, b.explain(err)
	}
	return r, nil
}

func (b *bucket) touch(ctx context.Context, name string) error {
	_, err := b.touchAndFingerprint(ctx, name)
	return err
}

// touchAndFingerprint gives the ETag. The service is trusted not to damage an object that nobody has replaced.
func (b *bucket) touchAndFingerprint(ctx context.Context, name string) (string, error) {
	attributes, err := b.objects.Attributes(ctx, name)
	if err != nil {
		return "", b.explain(err)
	}
	return strings.Trim(attributes.ETag, `"`), b.upload(ctx, keptPrefix+name, strings.NewReader(""))
}

// expectedFingerprint is right for an object of one part, unless the service encrypts it with a key of the user's.
func (*bucket) expectedFingerprint(object io.Reader) (string, error) {
	sum := md5.New() //nolint:gosec // S3 defines the ETag so
	_, err := io.Copy(sum, object)
	return hex.EncodeToString(sum.Sum(nil)), err
}

func (b *bucket) list(ctx context.Context, each func(string, int64, time.Time) error) error {
	return b.each(ctx, blob.ListOptions{Prefix: blobPrefix}, func(o *blob.ListObject) error { return each(o.Key, o.Size, o.ModTime) })
}

func (b *bucket) each(ctx context.Context, options blob.ListOptions, visit func(*blob.ListObject) error) error {
	for objects := b.objects.List(&options); ; {
		object, err := objects.Next(ctx)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return b.explain(err)
		}
		if err := visit(object); err != nil {
			return err
		}
	}
}

func (b *bucket) expire(ctx context.Context, name string, cutoff time.Time) (bool, error) {
	var old []string
	for _, key := range []string{name, keptPrefix + name} {
		attributes, err := b.objects.Attributes(ctx, key)
		if err = b.explain(err); errors.Is(err, ErrNotFound) {
			continue
		} else if err != nil || attributes.ModTime.After(cutoff) {
			return false, err
		}
		old = append(old, key)
	}
	for _, key := range old {
		if err := b.explain(b.objects.Delete(ctx, key)); err != nil && !errors.Is(err, ErrNotFound) {
			return false, err
		}
	}
	return len(old) > 0, nil
}

// sweep aborts multipart uploads, which take room and show in no listing of objects.
func (b *bucket) sweep(ctx context.Context, cutoff time.Time) (int, error) {
	count := 0
	pages := s3.NewListMultipartUploadsPaginator(b.client, &s3.ListMultipartUploadsInput{Bucket: &b.name, Prefix: new(b.prefix + blobPrefix)})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return count, b.explain(err)
		}
		for _, upload := range page.Uploads {
			if upload.Initiated == nil || upload.Initiated.After(cutoff) {
				continue
			}
			_, err := b.client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: &b.name, Key: upload.Key, UploadId: upload.UploadId})
			if err != nil && errorCode(err) != "NoSuchUpload" {
				return count, b.explain(err)
			}
			count++
		}
	}
	return count, nil
}

func (b *bucket) entries(ctx context.Context, folder, prefix string) (names []string, _ error) {
	err := b.each(ctx, blob.ListOptions{Prefix: folder + prefix, Delimiter: "/"}, func(o *blob.ListObject) error {
		names = append(names, strings.TrimPrefix(o.Key, folder))
		return nil
	})
	return names, err
}

func (b *bucket) removeFolder(ctx context.Context, folder string) error {
	removals, group := errgroup.WithContext(ctx)
	removals.SetLimit(removalsAtOnce)
	err := b.each(group, blob.ListOptions{Prefix: folder}, func(o *blob.ListObject) error {
		removals.Go(func() error {
			if err := b.explain(b.objects.Delete(group, o.Key)); !errors.Is(err, ErrNotFound) {
				return err
			}
			return nil
		})
		return nil
	})
	return cmp.Or(removals.Wait(), err)
}

func (b *bucket) close() error { return b.objects.Close() }

// explain turns the service's errors into the store's.
func (b *bucket) explain(err error) error {
	var response *awshttp.ResponseError
	switch code := errorCode(err); {
	case err == nil:
		return nil
	case code == "NoSuchBucket":
		return fmt.Errorf("bucket %q does not exist: create it first", b.name)
	case gcerrors.Code(err) == gcerrors.NotFound:
		return ErrNotFound
	case code == "QuotaExceeded", code == "XMinioAdminBucketQuotaExceeded",
		errors.As(err, &response) && response.HTTPStatusCode() == http.StatusInsufficientStorage:
		return fmt.Errorf("bucket %q is %w: %w", b.name, ErrNoSpace, err)
	case strings.Contains(err.Error(), "no EC2 IMDS role found"):
		return fmt.Errorf("bucket %q needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or add profile, instance_role or anonymous to its URL", b.name)
	}
	return fmt.Errorf("bucket %q: %w", b.name, err)
}

func errorCode(err error) string {
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		return api.ErrorCode()
	}
	return ""
}
