package grader

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/grading"
)

func cacheOf(entries int) *baselineCache {
	return &baselineCache{
		limit: entries * entryBytes, sizeOf: func(*grading.Baseline) int { return 0 }, doubtful: (*grading.Baseline).Doubtful,
	}
}

func TestCallersShareOneBaselineButNoError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := cacheOf(1)
		made, failed := 0, 0
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				baseline, err := cache.get(t.Context(), baselineKey{}, func() (*grading.Baseline, error) {
					time.Sleep(time.Second)
					made++
					if made == 1 {
						return nil, errors.New("the node is out of disk")
					}
					return &grading.Baseline{}, nil
				})
				assert.Equal(t, err == nil, baseline != nil)
				if err != nil {
					failed++
				}
			})
		}
		callers.Wait()
		require.Equal(t, 2, made)
		require.Equal(t, 1, failed)
	})
}

func TestTheBaselineThatWasUsedLongestAgoGoesFirst(t *testing.T) {
	cache := cacheOf(2)
	var made string
	for _, tenant := range "abacab" {
		_, err := cache.get(context.Background(), baselineKey{tenant: string(tenant)}, func() (*grading.Baseline, error) {
			made += string(tenant)
			return &grading.Baseline{}, nil
		})
		require.NoError(t, err)
	}
	require.Equal(t, "abcb", made)
}

func TestABaselineThatWasCutShortIsMadeAgainLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache, made := cacheOf(1), 0
		for range 4 {
			_, err := cache.get(t.Context(), baselineKey{}, func() (*grading.Baseline, error) {
				made++
				return &grading.Baseline{}, nil
			})
			require.NoError(t, err)
			time.Sleep(doubtfulFor * 2 / 3)
		}
		require.Equal(t, 2, made)
		require.Equal(t, entryBytes, cache.bytes)
	})
}
