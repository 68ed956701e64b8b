AWSTemplateFormatVersion: "2010-09-09"
# Without the first, a changed parameter would publish no new version of Api. It may not reach into
# Globals, so Api repeats each parameter that it takes from there.
Transform: [AWS::LanguageExtensions, AWS::Serverless-2016-10-31]
Description: One quickthaw model behind a streaming Function URL, with its jobs and webhooks

# The model is no parameter, since a later deployment would keep a parameter's old value.
Parameters:
  Pin:
    Type: String
    Description: A digest from `quickthaw pin`, to run that artifact and no other
    Default: ""
    AllowedPattern: ^([0-9a-f]{64})?$
  MemorySize:
    Type: Number
    Description: In MB. Each 1,769 buy a core, and a new account may be held to 3,008
    Default: 3008
    MinValue: 512
    MaxValue: 10240
  MostInstances:
    Type: Number
    Description: Caps Api, and so the bill. 0 reserves nothing, as a new account must
    Default: 0
    MinValue: 0
  Workers:
    Type: Number
    Description: The most instances that run jobs at once
    Default: 2
    MinValue: 2
    MaxValue: 1000
  SnapStart:
    Type: String
    Description: For Python 3.12 and later, once the model is built. A snapshot is billed while kept
    Default: None
    AllowedValues: [None, PublishedVersions]
  AlarmEmail:
    Type: String
    Description: Where alarms go. AWS sends it a link to confirm
    Default: ""
  UploadWebhook:
    Type: String
    Description: The URL that is told the result for each object in the bucket Uploads
    Default: ""
  BusyMinutes:
    Type: Number
    Description: Minutes of Api's and Worker's time in an hour, past which an alarm goes off
    Default: 30
    MinValue: 1

Conditions:
  IsCapped: !Not [!Equals [!Ref MostInstances, "0"]]
  HasEmail: !Not [!Equals [!Ref AlarmEmail, ""]]

Globals:
  Function:
    CodeUri: function.zip
    Runtime: python3.13
    Architectures: [x86_64]
    Handler: quickthaw.handlers.aws_lambda.handler
    LoggingConfig:
      LogGroup: !Ref Logs
    Environment:
      Variables:
        AWS_LAMBDA_EXEC_WRAPPER: /var/task/quickthaw-runtime # AWS's own loop cannot stream
        QUICKTHAW_QUANT: q4_0
        QUICKTHAW_PIN: !Ref Pin
        QUICKTHAW_ADAPTER: ""
        QUICKTHAW_TOKENIZER: ""
        QUICKTHAW_CHAT_TEMPLATE: ""
        QUICKTHAW_TOPOLOGY: ""
        QUICKTHAW_CALIBRATE: ""
        QUICKTHAW_IMATRIX: ""
        QUICKTHAW_SIZE: "" # in place of QUICKTHAW_QUANT
        QUICKTHAW_PREFIX: ""
        QUICKTHAW_USE: ""
        QUICKTHAW_BAKED: ""
        QUICKTHAW_STORE: !Sub s3://${Bucket}/models
        QUICKTHAW_QUEUE: !Ref Jobs
        QUICKTHAW_WEBHOOK_QUEUE: !Ref Webhooks
        QUICKTHAW_IMAGES_GB: "0" # no other process would share an image in /tmp

# Work flows one way, so nothing that a function writes can trigger it again:
#   Uploads/in/ -> UploadEvents -> Watcher
#   Api, Sweeper, Watcher -> Jobs -> Worker -> Uploads/out/, Webhooks -> Courier
Resources:
  Api:
    Type: AWS::Serverless::Function
    Properties:
      Role: !GetAtt ApiRole.Arn
      MemorySize: !Ref MemorySize
      Timeout: 300
      ReservedConcurrentExecutions: !If [IsCapped, !Ref MostInstances, !Ref AWS::NoValue]
      AutoPublishAlias: live
      AutoPublishAliasAllProperties: true
      VersionDeletionPolicy: Delete # or old snapshots would go on being billed
      SnapStart:
        ApplyOn: !Ref SnapStart
      FunctionUrlConfig:
        AuthType: NONE # the function checks bearer keys, whose header IAM's signature would take
        InvokeMode: RESPONSE_STREAM
      Environment:
        Variables:
          QUICKTHAW_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
          QUICKTHAW_MODELS: ""
          QUICKTHAW_DRAFT: ""
          QUICKTHAW_PIN: !Ref Pin
          MOST_INSTANCES: !Ref MostInstances # Lambda refuses a version that differs only in this
          QUICKTHAW_INVOKE_MODE: RESPONSE_STREAM # as the URL's
          QUICKTHAW_BUILD_AS_JOB: "on"
          QUICKTHAW_API_KEYS: !Sub secretsmanager:${ApiKeys}
          QUICKTHAW_WEBHOOK_SECRET: !Sub secretsmanager:${WebhookSecret}

  Worker:
    Type: AWS::Serverless::Function
    Properties:
      Role: !GetAtt WorkerRole.Arn
      MemorySize: !Ref MemorySize
      Timeout: 900
      EphemeralStorage:
        Size: 10240 # for a build's checkpoint
      Environment:
        Variables:
          QUICKTHAW_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
          QUICKTHAW_MODELS: ""
          QUICKTHAW_DRAFT: ""
      Events:
        Jobs:
          Type: SQS
          Properties:
            Queue: !GetAtt Jobs.Arn
            BatchSize: 4 # jobs decode together, within one timeout; of a batch's chunks, one is kept
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig:
              MaximumConcurrency: !Ref Workers

  Courier:
    Type: AWS::Serverless::Function
    Properties:
      Role: !GetAtt CourierRole.Arn
      MemorySize: 512
      Timeout: 60
      Environment:
        Variables:
          QUICKTHAW_WEBHOOK_SECRET: !Sub secretsmanager:${WebhookSecret}
      Events:
        Webhooks:
          Type: SQS
          Properties:
            Queue: !GetAtt Webhooks.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig:
              MaximumConcurrency: 2

  Sweeper:
    Type: AWS::Serverless::Function
    Properties:
      Role: !GetAtt SweeperRole.Arn
      MemorySize: 512
      Timeout: 300
      Events:
        Sweep:
          Type: Schedule
          Properties:
            Schedule: rate(15 minutes)

  Watcher:
    Type: AWS::Serverless::Function
    Properties:
      Role: !GetAtt WatcherRole.Arn
      MemorySize: 1024
      Timeout: 300
      Environment:
        Variables:
          QUICKTHAW_BUCKET_INPUT: !Sub s3://${Uploads}/in/
          QUICKTHAW_BUCKET_OUTPUT: !Sub s3://${Uploads}/out/
          QUICKTHAW_BUCKET_TEMPLATES: ""
          QUICKTHAW_BUCKET_WEBHOOK: !Ref UploadWebhook
          QUICKTHAW_WEBHOOK_SECRET: !Sub secretsmanager:${WebhookSecret}
      Events:
        Uploads:
          Type: SQS
          Properties:
            Queue: !GetAtt UploadEvents.Arn
            BatchSize: 1 # a batch file may take all of the timeout
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig:
              MaximumConcurrency: !Ref Workers

  Uploads:
    Type: AWS::S3::Bucket
    DependsOn: UploadEventsPolicy # S3 sends a test event as it makes the bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            AbortIncompleteMultipartUpload:
              DaysAfterInitiation: 1
      NotificationConfiguration:
        QueueConfigurations:
          - Event: s3:ObjectCreated:*
            Queue: !GetAtt UploadEvents.Arn
            Filter:
              S3Key:
                Rules: [{Name: prefix, Value: in/}]

  UploadEvents:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 360
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 10

  UploadEventsPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref UploadEvents]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: s3.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt UploadEvents.Arn
            # To name the bucket would be circular. Watcher ignores the events of other buckets.
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId

  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            AbortIncompleteMultipartUpload:
              DaysAfterInitiation: 1
          # The sweep deletes jobs and files sooner, but this outlives the stack.
          - Status: Enabled
            Prefix: models/jobs/
            ExpirationInDays: 30

  # The sweep sends a job's message again, so only a dead letter from UploadEvents needs a redrive.
  DeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 1209600

  Jobs:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 960 # above Worker's timeout
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 100 # each wait is a receipt

  Webhooks:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 360
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 100

  ApiKeys:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      Description: One key, or CALLER:KEY with commas between
      GenerateSecretString:
        PasswordLength: 48
        ExcludePunctuation: true

  WebhookSecret:
    Type: AWS::SecretsManager::Secret
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      Description: Signs webhooks
      GenerateSecretString:
        PasswordLength: 48 # letters and digits, and so the base64 of 36 bytes
        ExcludePunctuation: true

  Logs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      RetentionInDays: 30

  # All that the functions have in common.
  JobsPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject]
            Resource: !Sub ${Bucket.Arn}/models/jobs/*
          - Effect: Allow
            Action: s3:ListBucket # without it, S3 reports a missing object as a refusal
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: !GetAtt Logs.Arn

  ApiRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: [!Ref JobsPolicy]
      Policies:
        - PolicyName: api
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${Bucket.Arn}/models/*
              - Effect: Allow
                Action: s3:DeleteObject # a response, a job, a file, or the key of a build to redo
                Resource: !Sub ${Bucket.Arn}/models/jobs/*
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: [!GetAtt Jobs.Arn, !GetAtt Webhooks.Arn]
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: [!Ref ApiKeys, !Ref WebhookSecret]

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: [!Ref JobsPolicy]
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject]
                Resource: !Sub ${Bucket.Arn}/models/*
              - Effect: Allow
                Action: s3:DeleteObject
                Resource: !Sub ${Bucket.Arn}/models/jobs/*
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject] # a result is replaced by a conditional write
                Resource: !Sub ${Uploads.Arn}/out/*
              - Effect: Allow
                Action: s3:AbortMultipartUpload # from 1 GB, for which only Worker has the disk
                Resource:
                  - !Sub ${Bucket.Arn}/models/*
                  - !Sub ${Uploads.Arn}/out/*
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Uploads.Arn
              - Effect: Allow
                Action:
                  - sqs:ChangeMessageVisibility
                  - sqs:DeleteMessage
                  - sqs:GetQueueAttributes
                  - sqs:ReceiveMessage
                Resource: !GetAtt Jobs.Arn
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt Webhooks.Arn

  CourierRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: [!Ref JobsPolicy]
      Policies:
        - PolicyName: courier
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:DeleteObject
                Resource: !Sub ${Bucket.Arn}/models/jobs/*
              - Effect: Allow
                Action:
                  - sqs:ChangeMessageVisibility
                  - sqs:DeleteMessage
                  - sqs:GetQueueAttributes
                  - sqs:ReceiveMessage
                Resource: !GetAtt Webhooks.Arn
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Ref WebhookSecret

  SweeperRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: [!Ref JobsPolicy]
      Policies:
        - PolicyName: sweeper
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:DeleteObject
                Resource: !Sub ${Bucket.Arn}/models/jobs/*
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: [!GetAtt Jobs.Arn, !GetAtt Webhooks.Arn]

  WatcherRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: [!Ref JobsPolicy]
      Policies:
        - PolicyName: watcher
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${Uploads.Arn}/in/*
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject] # for an object's error
                Resource: !Sub ${Uploads.Arn}/out/*
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Uploads.Arn
              - Effect: Allow
                Action: s3:DeleteObject
                Resource: !Sub ${Bucket.Arn}/models/jobs/*
              - Effect: Allow
                Action: [sqs:DeleteMessage, sqs:GetQueueAttributes, sqs:ReceiveMessage]
                Resource: !GetAtt UploadEvents.Arn
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: [!GetAtt Jobs.Arn, !GetAtt Webhooks.Arn]
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Ref WebhookSecret

  Alarms:
    Type: AWS::SNS::Topic

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasEmail
    Properties:
      TopicArn: !Ref Alarms
      Protocol: email
      Endpoint: !Ref AlarmEmail

  ApiAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Callers have been getting 5xx for a quarter of an hour
      Namespace: AWS/Lambda
      MetricName: Url5xxCount
      Dimensions: [{Name: FunctionName, Value: !Ref Api}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  WorkerAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Worker crashes, or runs out of time or memory
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Worker}]
      Statistic: Sum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  CourierAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Webhooks are not being sent
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Courier}]
      Statistic: Sum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  SweeperAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The sweep fails, so a lost job would stay lost
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Sweeper}]
      Statistic: Sum
      Period: 900
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  BacklogAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A job has waited for an hour
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{Name: QueueName, Value: !GetAtt Jobs.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 3600
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  DeadLetterAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A job or a webhook has been put off a hundred times, or an upload's event ten times
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

  BillAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The functions have run for more than BusyMinutes in an hour
      Metrics:
        - Id: minutes
          Expression: (FILL(api, 0) + FILL(worker, 0)) / 60000
        - Id: api
          ReturnData: false
          MetricStat:
            Period: 3600
            Stat: Sum
            Metric:
              Namespace: AWS/Lambda
              MetricName: Duration
              Dimensions: [{Name: FunctionName, Value: !Ref Api}]
        - Id: worker
          ReturnData: false
          MetricStat:
            Period: 3600
            Stat: Sum
            Metric:
              Namespace: AWS/Lambda
              MetricName: Duration
              Dimensions: [{Name: FunctionName, Value: !Ref Worker}]
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref BusyMinutes
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Alarms]

Outputs:
  BaseUrl:
    Description: For an OpenAI client
    Value: !Sub ${ApiUrl.FunctionUrl}v1
  ApiKeys:
    Description: For `aws secretsmanager get-secret-value --secret-id`
    Value: !Ref ApiKeys
  WebhookSecret:
    Description: Likewise. It verifies webhooks as it is, or with whsec_ before it
    Value: !Ref WebhookSecret
  Store:
    Description: For `quickthaw build --store`
    Value: !Sub s3://${Bucket}/models
  Uploads:
    Description: Each object under in/ gets its result under out/
    Value: !Sub s3://${Uploads}
  Queue:
    Description: For `quickthaw batch --queue` and `quickthaw worker --queue`
    Value: !Ref Jobs
