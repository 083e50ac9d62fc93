package build

import "context"

// Plan does all that comes before a Dockerfile's first step.
func (b Builder) Plan(ctx context.Context, text string) error {
	file, err := parse(text)
	if err == nil {
		_, err = b.newJob(false).plan(ctx, file, Dockerfile{Text: text})
	}
	return err
}
